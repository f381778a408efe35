"""The command line, advice, diagnosis, warming and reports."""
