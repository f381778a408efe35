"""The tables of what each torch call means. `torch_calls.py` looks a call up in them."""
