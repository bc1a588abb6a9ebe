"""The hook: the code that each Python of a job loads, and that reports facts about it."""
