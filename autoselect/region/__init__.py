"""A chain of torch calls as one kernel: read from the calls, and judged against them."""
