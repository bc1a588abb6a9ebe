"""Deploy, launch and watch training jobs on GPU hosts and in Proxmox containers."""

__version__ = "0.1.0"
