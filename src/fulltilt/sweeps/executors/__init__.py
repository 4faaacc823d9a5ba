"""The ways to run a sweep: in local processes, on Ray, or vectorised in one program."""
