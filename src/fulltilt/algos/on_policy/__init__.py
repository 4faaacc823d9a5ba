"""Policy-gradient algorithms, which learn from fresh rollouts."""
