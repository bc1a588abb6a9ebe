"""A threaded trainer for DFlash drafters. Run it as `python -m trainer`."""

import sys

from trainer.moved import ImportHook

# First, so that a file left behind by an older copy of this folder is never imported.
sys.meta_path.insert(0, ImportHook())
