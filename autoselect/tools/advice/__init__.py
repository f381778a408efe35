"""`autoselect advise`: what to change in files of Triton kernels, which are read and never run."""
