"""Apply a run's models to new files, to write predictions or to score them."""
