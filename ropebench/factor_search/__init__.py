"""Finding a setting: the search for a table, and the recommendation that is built on it."""
