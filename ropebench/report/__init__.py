"""Tables, verdicts, plots and exports, made from run folders alone. No torch."""
