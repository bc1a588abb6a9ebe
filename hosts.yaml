# Where jobs run, and what they run. docs/hosts.md describes every setting.
default: local
files: [trainer/, examples/]
command: python -m trainer train --config examples/smollm2.yaml

hosts:
  local: {}                      # neither ssh nor container: this machine

  # A container on a Proxmox host. Pick it with -H lab.
  # lab:
  #   ssh: root@pve.example.com  # [user@]host[:port], or an alias from your ssh config
  #   container: 200
  #   python: /opt/venv/bin/python
  #   restarts: 3                # after a stall, or a failure that a restart can cure
  #   protect_runs: true         # ask before touching another person's run
  #   env:
  #     HF_TOKEN: ${HF_TOKEN:-}  # from your environment, at launch
