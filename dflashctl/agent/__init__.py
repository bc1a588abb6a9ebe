"""The part of dflashctl that runs on the host.

It travels as a zip under the name `dflashctl_agent`, so it imports only the standard library of
Python 3.9 and, by relative imports, itself. The laptop also imports `common`, `logs`, `bootstrap`,
`health.startup` and `launch.import_probe`, which therefore must work on macOS and Windows too.
"""
