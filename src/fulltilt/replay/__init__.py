"""Replay buffers: how steps are stored. `samplers` has the ways to draw from them."""
