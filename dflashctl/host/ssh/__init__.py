"""The two ssh transports, OpenSSH and fabric, and the ssh settings that they share."""
