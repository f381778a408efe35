"""Serving calls: the dispatcher, its C fast path, and the ops that users call."""
