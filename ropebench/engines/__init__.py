"""A measured setting in the words of a serving engine."""
