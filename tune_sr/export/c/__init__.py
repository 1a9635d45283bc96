"""Export as C.

rounding               traced nodes -> those that C has, with fixed-point rounding spelt out
stages                 nodes -> stages of units, without those that nothing reads
network                stages -> tables of weights, and calls of the kernels in templates/layers.h
events, lit_cells      what runs the network: on whole events, or on each lit cell
sources                the two files
library                builds them, and calls the result
"""
