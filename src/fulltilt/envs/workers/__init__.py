"""Environments in other processes, on this machine or on a cluster. Nothing here loads JAX."""
