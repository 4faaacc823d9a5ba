"""The parts that RIA, CaDM and TMCL share."""
