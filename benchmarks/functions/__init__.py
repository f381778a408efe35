"""Whole numerical functions, beside eager torch and `torch.compile`."""
