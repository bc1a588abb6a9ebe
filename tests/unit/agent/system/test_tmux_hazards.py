import pytest

from dflashctl.agent.system.tmux_hazards import in_config_files, in_settings

HAZARDS = [
    "set -s exit-unattached on",
    "set-option -g exit-unatt",
    "set -g mouse on ; set -s exit-unattached on",
    "set-hook -g client-detached killw",
    "set-hook -g client-attached 'set destroy-unattached on'",
    "set -g client-detached[1] 'kill-session'",
    "set-hook -g session-created {\n  rename other\n}",
    "run '~/.tmux/plugins/tpm/tpm'",
    "source-file ~/.tmux.local",
    "new-session -s train",
]
HARMLESS = [
    "# kill-server",
    "set -s exit-unattached off",
    "set -g destroy-unattached on",
    "setw -g automatic-rename on",
    "set -g status-left 'a new run'",
    "bind r source-file ~/.tmux.conf",
    "bind x \\\n  kill-pane",
    "set-hook -g client-attached 'display hello'",
    "set-hook -g after-new-window 'rename-window x'",
]


@pytest.mark.parametrize("config", HAZARDS + HARMLESS)
def test_config_files(tmp_path, config):
    (file := tmp_path / ".config/tmux/tmux.conf").parent.mkdir(parents=True)
    file.write_text(f"set -g mouse on\n{config}\n")
    found = in_config_files({"HOME": str(tmp_path)})
    assert (found or "").startswith(f"{file}:") == (config in HAZARDS)


def test_only_hooks_and_exit_unattached_count_on_a_running_server():
    shown = "exit-unattached off\nclient-attached\npane-border-format run\nremain-on-exit on\n"
    assert in_settings(shown + "window-renamed[0] display-message x\n") is None
    assert in_settings(shown + "pane-exited[0] run-shell x\n") == "pane-exited"
    assert in_settings(shown.replace("off", "on")) == "exit-unattached"
