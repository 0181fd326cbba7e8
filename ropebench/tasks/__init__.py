"""The tasks, one to a file, each with its metrics."""
