"""What a running search tells its user: the time that is left, and the best trials so far."""
