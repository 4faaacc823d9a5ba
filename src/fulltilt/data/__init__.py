"""Logged experience, and one reader for each file format."""
