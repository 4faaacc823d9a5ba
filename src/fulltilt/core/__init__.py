"""The algorithm protocol, and the types that every layer shares."""
