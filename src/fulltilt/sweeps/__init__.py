"""Several runs trained and compared together: seeds, and grids of settings."""
