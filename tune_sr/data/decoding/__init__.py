"""Turn the entries of a file into arrays of numbers, chunk by chunk."""
