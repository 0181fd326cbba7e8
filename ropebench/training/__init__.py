"""The training loop of the small transformer."""
