"""Errors, logging, files, signals and threads, which every other folder uses."""
