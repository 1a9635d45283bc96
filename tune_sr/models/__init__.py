"""The built-in networks, one folder each. They take and return physical units.

A folder's `__init__` declares the model's settings and does not import torch, so spaces load without it.
"""
