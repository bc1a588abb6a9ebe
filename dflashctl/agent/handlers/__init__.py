"""The functions that answer the CLI's requests, in one module for each command."""
