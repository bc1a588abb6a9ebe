"""Read steps, losses and other metrics from the text of a log."""
