"""The host's operating system: processes, paths, locks, tmux, cgroups and GPUs."""
