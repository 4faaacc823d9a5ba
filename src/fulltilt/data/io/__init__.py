"""Reading datasets from files."""
