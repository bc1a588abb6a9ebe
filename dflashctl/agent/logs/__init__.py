"""Reading a job's log: bytes to lines, lines to tracebacks and progress, and those to a verdict."""
