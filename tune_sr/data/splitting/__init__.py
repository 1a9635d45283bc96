"""Divide the events into training, validation and test data, with each event in one of them alone."""
