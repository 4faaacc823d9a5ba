"""Algorithms that fit an ensemble of dynamics models, and act by planning with it."""
