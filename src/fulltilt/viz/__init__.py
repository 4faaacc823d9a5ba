"""Plots and videos of a run."""
