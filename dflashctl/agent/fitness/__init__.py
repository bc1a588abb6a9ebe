"""The host's half of `doctor` and `setup`. The laptop imports `messages` alone."""
