"""Each kind of environment, behind one interface."""
