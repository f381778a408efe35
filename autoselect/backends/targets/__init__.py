"""Ascend chips that need not be present: what can be learned about a formula without one."""
