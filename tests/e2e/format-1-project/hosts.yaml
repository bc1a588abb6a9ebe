default: here
project: kept
files: [start.sh, version.txt]
exclude: ["*.bak"]
command: bash start.sh
env: {LEVEL: 010, TOKEN: "${TOKEN:-}"}
session: kept
stop_timeout: 90s
stall_after: 8m
progress_pattern: 'step=(?P<step>\d+) loss=(?P<loss>\S+)'
restarts: 1
on_unhealthy: keep
notify: cat >/dev/null
python_hook: false
clear: [cache]

hosts:
  here: {python: /usr/bin/python3}
  lab:
    ssh: root@pve.example.com:2222
    container: "200"
    ssh_config: /dev/null
    transport: fabric
    password: ${PVE_PASSWORD}
    sudo: true
    connect_timeout: 5
    workspace: /srv/work
    python: /opt/venv/bin/python
    links: {data: /workspace/data}
    transfer: stream
    copy_to: /root
