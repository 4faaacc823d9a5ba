"""Optimisers, and the state of a network that is being trained."""
