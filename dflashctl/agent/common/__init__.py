"""What both the CLI and the agent import, so it must also work on macOS and Windows."""
