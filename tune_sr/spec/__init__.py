"""The search space: YAML in, validated settings and distributions out."""
