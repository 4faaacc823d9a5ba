"""Measuring a run without making it: short trials, and forecasts from them as a `Profile`."""
