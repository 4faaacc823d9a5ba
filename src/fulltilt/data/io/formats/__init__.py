"""One reader for each format that stores whole arrays."""
