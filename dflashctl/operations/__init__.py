"""The laptop's side of commands that take more than one request. They print nothing."""
