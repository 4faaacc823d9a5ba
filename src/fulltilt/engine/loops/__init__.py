"""The training loops. Each runs the same program on a different kind of source."""
