"""The built-in formulations, one module per op, each imported when its op is first used.

They are registered exactly as a user's are. Several are unsafe on purpose: they are published as
fast, and only the gate may turn them down.
"""
