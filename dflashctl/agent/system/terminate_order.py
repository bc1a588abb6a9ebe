"""The order in which a job's processes get SIGTERM, chosen so that it can save a checkpoint."""

from __future__ import annotations

import ctypes
import signal

from .processes import Process, with_descendants

_SHELLS = frozenset({"ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"})
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207


def signal_next_group(processes: set[Process]) -> set[Process]:
    """Signal and return all processes except those that another one needs in order to save."""
    shells = set(filter(_is_terminal_shell, processes))
    others = processes - shells
    group = (
        others - _relays(processes) - _workers(processes) - _ranks(processes) or others or shells
    )
    # When a terminal's shell dies, the kernel sends the job SIGHUP. So it has to live, but it must
    # not run on to a script's next line. tmux undoes a SIGSTOP; it does not see a tracer's stop.
    for shell in shells - group:
        _ptrace(_PTRACE_SEIZE, shell)
        _ptrace(_PTRACE_INTERRUPT, shell)
    # Signal parents first, since a script that saw its child die would run its next line.
    for process in sorted(group, key=lambda process: (process.started, process.pid)):
        process.signal(signal.SIGTERM)
        if process in shells:
            process.signal(signal.SIGHUP)
            _ptrace(_PTRACE_DETACH, process)
        process.signal(signal.SIGCONT)  # a suspended job cannot save
    return group


def _is_terminal_shell(process: Process) -> bool:
    interactive_or_leader = process.ignores(signal.SIGTERM) or process.pid == process.session
    return process.name in _SHELLS and process.has_terminal and interactive_or_leader


def _relays(processes: set[Process]) -> set[Process]:
    """Return the readers of the job's output, such as `tee`. Without them its prints fail."""
    outputs = {process.descriptor(number) for process in processes for number in (1, 2)}
    pipes = {name for name in outputs if name.startswith("pipe:")}
    return {process for process in processes if process.descriptor(0) in pipes}


def _workers(processes: set[Process]) -> set[Process]:
    """Return the multiprocessing children of a job that handles SIGTERM.

    A DataLoader raises in the main process as soon as one of its workers dies.
    """
    by_pid = {process.pid: process for process in processes}

    def is_worker(process: Process) -> bool:
        parent = by_pid.get(process.parent)
        if not parent or parent.name in _SHELLS:
            return False
        words = process.arguments()
        helps = words == parent.arguments() or any("from multiprocessing." in w for w in words)
        return helps and (parent.catches(signal.SIGTERM) or is_worker(parent))

    return set(filter(is_worker, processes))


def _ranks(processes: set[Process]) -> set[Process]:
    """Return what a torchrun among the processes has started, since it passes SIGTERM on."""
    elastic = {process for process in processes if "TORCHELASTIC_RUN_ID" in process.environment()}
    launchers = {p.pid for p in processes - elastic if p.is_python and p.catches(signal.SIGTERM)}
    return with_descendants((p for p in elastic if p.parent in launchers), list(processes))


def _ptrace(request: int, process: Process) -> None:
    """Call ptrace, which does nothing where it is forbidden. A tracer that dies detaches."""
    if process.alive():
        ctypes.CDLL(None).ptrace(request, process.pid, None, None)
