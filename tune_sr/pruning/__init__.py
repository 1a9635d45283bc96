"""Which weights go, and what a round carries over from the last."""
