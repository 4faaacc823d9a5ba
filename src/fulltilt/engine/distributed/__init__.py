"""Central inference for workers that step asynchronously."""
