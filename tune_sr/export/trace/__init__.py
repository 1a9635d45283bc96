"""A model's forward pass as a graph of nodes, for the exports that generate code."""
