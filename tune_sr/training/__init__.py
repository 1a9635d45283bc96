"""The epoch loop. Nothing here knows about Ray."""
