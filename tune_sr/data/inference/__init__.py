"""What `init` guesses about files for which there is no space yet. `discover.py` puts the steps together."""
