"""`train` and `extend`, on one training loop."""
