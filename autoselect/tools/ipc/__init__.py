"""What passes between `autoselect run` and the processes of its program."""
