"""Choosing between candidates. Nothing here names a device or an op."""
