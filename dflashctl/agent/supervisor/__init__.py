"""The process that tmux runs for each run, and how other processes start and stop it."""
