"""From YAML to typed settings and distributions. What depends on the task is checked in `study.space`."""
