"""Starting a run, and driving its loop while it logs, evaluates and saves."""
