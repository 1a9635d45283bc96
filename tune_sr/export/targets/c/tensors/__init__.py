"""The program for a network whose layers run on many rows of an event: on its particles, or on its pixels.

It computes one event at a time, with a row in each lane of a vector.

expansion    rewrites softmax, pooling and convolutions in the few operations that the rest knows
channels     tells which elements of a tensor are one quantity in different rows
columns      holds a quantity's values in all rows, and the groups in which such columns are computed
windows      tells where the windows of convolutions and pooling lie
splitting    splits a graph into those groups
schedule     orders the groups as steps, and gives them memory
row_steps    writes a step that runs one network on each row, or on each pair of rows
kernels      writes the other steps: copies, convolutions and look-ups
masking      proves that a model masks its padding
program      joins the steps, and leaves out the rows that are padding
"""
