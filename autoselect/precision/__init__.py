"""Probes, references, bounds and verdicts. Whoever owns a subject runs it against these rules."""
