"""Fixed-point arithmetic: each Linear and Conv layer rounds what it reads, and sums its products exactly.

sites        which layers there are, and the batch normalisation that folds into each
grids        the values that a width allows, and rounding to them
quantized    a layer's grids, which a checkpoint keeps apart from the weights, and its bit operations
training     the `Method`: it finds the scales, and trains through the rounding
live         one layer in training
freezing     the end of a training, when the weights come to rest on their grids
learning     widths that are trained under a penalty on bit operations
deployment   the model that validation, users and exports get, with its weights on their grids
"""
