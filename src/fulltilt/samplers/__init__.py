"""Ways to draw a stage's batch from experience. Each is one file, and `base` has the interface."""
