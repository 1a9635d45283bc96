"""From files to events: readers, the decoded cache, checks and splits."""
