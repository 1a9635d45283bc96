"""Fixed-point arithmetic: each Linear and Conv layer rounds what it reads, and sums its products exactly.

sites        a layer to quantise, and its channels
discovery    which layers there are, and the batch normalisation that folds into each
attention    torch's attention, with its projections as Linear layers
products     the product inside a layer that has a forward of its own
grids        the choice of a fixed-point type for given values
scales       the choice of a grid for each input, for a layer's results and for its weights
padding      which values of an input are padding, and set no scale
calibration  the pass over some training events that finds the scales
proof        the check that a very fine grid keeps the float model's function
quantized    a layer's grids, which a checkpoint keeps apart from the weights, and its bit operations
training     the `Method`: it finds the scales, and trains through the rounding
live         one layer in training
freezing     the end of a training, when the weights come to rest on their grids
learning     widths that are trained under a penalty on bit operations
deployment   the model that validation, users and exports get, with its weights on their grids
"""
