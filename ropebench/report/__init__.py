"""Plots and the HTML report, made from run folders alone. Nothing here imports torch."""
