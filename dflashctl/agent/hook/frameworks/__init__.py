"""What the hook reads from each framework. A file here loads once the job has imported that one."""
