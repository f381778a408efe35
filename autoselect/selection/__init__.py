"""Candidates, the search, the race and the store. Nothing here names a device or an op."""
