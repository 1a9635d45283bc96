"""What leaves a run: predictions and exported networks, and what those cost."""
