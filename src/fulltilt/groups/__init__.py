"""Many runs at once: several seeds, and sweeps over settings."""
