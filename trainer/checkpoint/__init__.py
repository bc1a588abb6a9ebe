"""Checkpoints, their copies across ranks, and the exported drafter."""
