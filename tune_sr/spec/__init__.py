"""Parse YAML into typed settings and distributions. Checks that need the task are in `study.space`."""
