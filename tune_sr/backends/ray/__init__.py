"""Run trials as Ray Tune experiments. This is the only package that imports Ray."""
