"""The backends, which run a search's trials."""
