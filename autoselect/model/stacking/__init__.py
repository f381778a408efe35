"""Our kernels inside another compiler's graph."""
