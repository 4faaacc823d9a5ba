"""Networks, and the optimiser step."""
