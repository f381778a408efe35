"""Where decisions are kept: the disk cache, bundles, and a job's shared store."""
