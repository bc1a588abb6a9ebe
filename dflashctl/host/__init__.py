"""Reaching a host: the transports, `pct`, and the conversation with the agent."""
