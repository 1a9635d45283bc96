"""Measure the training events: their scales, their missing-value markers and their summary."""
