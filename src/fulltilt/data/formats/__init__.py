"""Writing datasets to files."""
