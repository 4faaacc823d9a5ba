"""Choosing devices, threads, workers and kernels for a run."""
