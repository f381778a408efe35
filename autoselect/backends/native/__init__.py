"""C that is built on the user's machine: the system compiler, and the warm path's extension."""
