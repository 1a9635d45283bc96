"""Structured pruning: remove whole neurons and channels, with everything that depends on them.

`layouts` describes each kind of layer's channels, `wiring` finds how they connect, and `units` groups those
that must be removed together. `choice` picks the units, and `cutting` removes them and checks the result.
"""
