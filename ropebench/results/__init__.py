"""Run folders, statistics and the verdict. Nothing here imports torch."""
