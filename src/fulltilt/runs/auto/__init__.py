"""`auto`: choosing an algorithm and its settings from facts about the problem."""
