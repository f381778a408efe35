"""The CPU backend: formulas printed as vectorised C and built by the system compiler."""
