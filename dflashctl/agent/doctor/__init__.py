"""Collect facts about the host for `doctor` and `setup`. The laptop judges them."""
