"""The hyperparameter search of one experiment: its trials, the sampler and early stopping."""
