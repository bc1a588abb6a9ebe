"""Shell scripts for work that cannot use the agent, as on a host with no Python yet."""
