"""Stacks: several trials of one shape that take each training step together, in one process."""
