"""Tasks, and the sweep that runs them."""
