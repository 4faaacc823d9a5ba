"""Optional native code, and what lets JAX call, differentiate and batch it."""
