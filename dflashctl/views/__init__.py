"""What people and programs read. Results go to stdout, and all else to stderr."""
