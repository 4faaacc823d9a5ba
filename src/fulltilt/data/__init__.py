"""Offline datasets. Readers in `io` give a `Log`, which `transitions` turns into a `Dataset`."""
