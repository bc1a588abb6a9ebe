"""The checks of `doctor`. Each is a function from a Checkup to a CheckResult."""
