"""The chain of pruning rounds: the goal of each, its starting network, and the measurement of its winner."""
