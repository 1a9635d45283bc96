"""A network as typed tensor operations. Quantisation, costs and the exports all read this one description.

types     the shape, the number type and the fixed-point type of a tensor
nodes     a node, and a graph of nodes
ops       the table of known operations
capture   the recorder, which runs a model and returns its graph
passes    the functions that simplify a graph or measure it
"""
