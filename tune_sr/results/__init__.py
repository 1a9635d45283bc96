"""Read a stored run as records and as tables, without Ray or torch."""
