"""Gymnasium environments on the host, and compiled ones."""
