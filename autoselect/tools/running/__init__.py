"""`autoselect run`: reaching into every process of an unedited program."""
