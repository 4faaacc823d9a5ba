"""Off-policy evaluation: a policy's return, estimated from a log of other decisions."""
