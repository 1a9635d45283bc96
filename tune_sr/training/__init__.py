"""The epoch loop, which is independent of the backend, the task, the model and the compression method."""
