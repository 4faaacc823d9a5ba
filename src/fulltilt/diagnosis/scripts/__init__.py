"""The doctor for a training script that knows nothing of fulltilt."""
