"""Users' own Triton kernels: finding the sites in their source, and choosing among rewrites."""
