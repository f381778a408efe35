"""Formulas that nobody wrote: derived by identities, or fitted to a function's values."""
