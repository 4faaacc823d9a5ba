"""The compiled train step, the loops that run it, and the collectors that feed it."""
