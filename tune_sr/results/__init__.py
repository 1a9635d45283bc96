"""A stored run, as records and as tables. Opening it needs neither Ray nor torch."""
