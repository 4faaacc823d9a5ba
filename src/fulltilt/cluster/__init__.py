"""Training across processes and machines: inference servers, replay shards and learners."""
