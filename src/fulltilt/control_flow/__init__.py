"""Loops and branches that do not make a GPU wait for the host."""
