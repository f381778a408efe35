"""What an op is: its record, its variants, and the gate that they must pass."""
