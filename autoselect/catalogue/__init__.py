"""The record of each op, and its variants."""
