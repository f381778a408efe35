"""A chain of torch calls as one kernel, forward and backward. A single op is the shortest."""
