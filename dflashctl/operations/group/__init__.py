"""The commands that treat the members of a group as one."""
