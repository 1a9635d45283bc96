"""Run the commands, each from its own file, and print all that the terminal shows."""
