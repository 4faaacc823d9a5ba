"""Settings and free functions that algorithms of several families share."""
