"""Documents, and how they become tokens."""
