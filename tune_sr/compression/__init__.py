"""Make a model smaller: which weights are pruned, when, and what a round carries over from the last.

Four choices are independent: how weights are scored (`criteria`), how layers share the sparsity
(`allocation`), which weights are removed together (`masks`, `structured`), and when (`carryover`, `gradual`).
"""
