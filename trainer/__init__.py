"""A threaded trainer for DFlash drafters. Run it as `python -m trainer`."""
