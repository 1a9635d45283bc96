"""What keeps the test events apart from the training events: event numbers, and copies told by content."""
