"""Hand the events to a model as batches of tensors."""
