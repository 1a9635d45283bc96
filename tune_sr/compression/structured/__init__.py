"""Remove whole neurons and channels, with everything that depends on them.

`layouts` says how each kind of layer lays out its channels, `wiring` finds which channels meet, `units` groups
those that must go together, `cutting` removes them and checks the result, and `choice` picks which go.
"""
