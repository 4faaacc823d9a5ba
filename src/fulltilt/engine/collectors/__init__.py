"""Collecting rollouts from environments."""
