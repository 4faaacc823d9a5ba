"""Environments with several agents, in PettingZoo's parallel or turn-based form."""
