"""Start again what a shutdown lost, by a command or at boot."""
