"""Records the Triton launches of an unedited program, for `advise --launches`."""
