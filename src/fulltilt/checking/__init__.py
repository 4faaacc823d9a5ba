"""`check`: what in a source would spoil training, found before any training."""
