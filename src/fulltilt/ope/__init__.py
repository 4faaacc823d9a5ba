"""Off-policy evaluation: a policy's return, estimated from another policy's data."""
