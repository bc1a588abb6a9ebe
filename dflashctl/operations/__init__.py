"""What each command does. These return plain results, and print nothing."""
