"""Algorithms that are made to learn from a fixed dataset."""
