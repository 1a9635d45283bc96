"""The command line, one file for each command, and all that the terminal shows."""
