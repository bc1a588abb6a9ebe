"""Read a job's log: split it into lines, find progress and tracebacks, and report findings."""
