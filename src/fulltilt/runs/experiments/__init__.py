"""Experiments as TOML files: reading one, and writing the one that repeats a run."""
