"""The built-in networks, one folder each. They take and return physical units.

A folder's `__init__` declares the model's settings and imports no torch, so that a space can be read without.
"""
