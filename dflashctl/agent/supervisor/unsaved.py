"""Tell whether a job that was stopped had no way to save a checkpoint."""

from __future__ import annotations

import signal

from ..health.judge import Judge
from ..store.runs import Run
from ..system.processes import Process

_ADVICE = {
    None: "handle SIGTERM in the job, and save there",
    "transformers": "set enable_jit_checkpoint=True in its TrainingArguments",
    "lightning": "give its Trainer a ModelCheckpoint(save_on_exception=True)",
    "keras": "add keras.callbacks.BackupAndRestore, which saves as it goes",
}


def why_unsaved(run: Run, job: set[Process]) -> str | None:
    """Return a notice if a stop cost the run its latest steps. `job` was read before SIGTERM."""
    judge = Judge(run)
    step = judge.status()["progress"]["step"]
    if not step or judge.evidence.finished:
        return None
    known = judge.evidence.seen.trainers
    # torchrun and data workers have handlers of their own, so only the processes that step count.
    trainers = [process for process in job if str(process.pid) in known]
    framework = next(filter(None, (known[str(process.pid)] for process in trainers)), None)
    handled = any(process.catches(signal.SIGTERM) for process in trainers or job)
    if handled and framework != "lightning":  # whose own handler only ends the loop
        return None
    return (
        f"nothing was saved when {run.tag} stopped at step {step:,}, so only its earlier "
        f"checkpoints remain: {_ADVICE.get(framework, _ADVICE[None])}"
    )
