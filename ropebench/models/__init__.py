"""The small transformer, its checkpoints, and pretrained models."""
