"""Offline datasets. Readers in `io` give a `RawLog`, which `transitions` turns into a `Dataset`."""
