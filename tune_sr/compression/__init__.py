"""Make a model smaller: which weights go, when they go, and what a round carries over from the last.

Four choices are kept apart: how a weight is scored (`criteria`), how the layers share what is kept
(`allocation`), which weights go together (`masks`, `structured`), and when they go (`carryover`, `gradual`).
"""
