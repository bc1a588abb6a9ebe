"""The steps of a launch: check it, stop the old run, and start the new one or queue it."""
