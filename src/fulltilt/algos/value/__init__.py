"""Value-based algorithms, which act greedily on learned Q-values."""
