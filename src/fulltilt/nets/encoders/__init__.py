"""Networks that turn an observation into a vector of features."""
