"""The epoch loop. It knows no backend, no task, no model class and no way to compress."""
