"""Judge a run from its log, its processes and its records. `verdict` decides its state."""
