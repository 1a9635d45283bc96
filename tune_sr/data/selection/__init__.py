"""Choose what is read: the trees, the branches, the cuts, the weights and the classes."""
