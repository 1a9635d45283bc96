"""Guess a space for data files, as `init` does. `discover.py` puts the steps together."""
