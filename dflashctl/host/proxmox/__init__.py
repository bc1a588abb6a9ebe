"""The Proxmox node: its `pct` command and its containers."""
