"""Evaluates the Python code around a launch, without running it."""
