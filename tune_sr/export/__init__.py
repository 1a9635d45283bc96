"""Export trained networks, check each export against its model, and measure its size and its latency."""
