"""The part of dflashctl that runs on the host.

It travels as a zip under the name ``dflashctl_agent``, so it imports only the standard library of
Python 3.9 and, by relative imports, itself. The laptop imports `errors`, `hashing`, `logs`,
`manifest`, `messages`, `probe`, `protocol`, `storage`, `summary` and `text`, which therefore must
also work on macOS and Windows.
"""
