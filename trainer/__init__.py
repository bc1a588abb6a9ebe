"""A threaded trainer for DFlash drafters. Run it as `python -m trainer`."""

from trainer import moved

moved.install()
