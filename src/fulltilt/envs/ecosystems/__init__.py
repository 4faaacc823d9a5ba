"""Environments of other libraries, which are recognised by their attributes and never imported."""
