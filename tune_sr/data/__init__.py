"""Turn files into events: read, select, decode, cache, check and split them."""
