"""What is measured on the training events: their scales, their markers and their summary."""
