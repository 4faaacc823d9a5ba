"""The run folder, and what can be done with a trained run."""
