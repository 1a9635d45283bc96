"""Apply a run's models to new files: predictions, and scores."""
