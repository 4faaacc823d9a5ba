"""Gymnasium's MuJoCo locomotion tasks, stepped as a batch."""
