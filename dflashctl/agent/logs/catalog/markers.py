"""Signatures that change what an error near them means."""

# Exceptions that only report another process's death. They are shown when nothing else is.
SECONDARY_ERRORS = (
    *("CalledProcessError", "Connection closed by peer", "Connection reset by peer"),
    *("BrokenPipeError", "NCCL communicator was aborted"),
)

# Each marks an error as harmless, on its own line or in the few lines after or before it.
HARMLESS_IF_BEFORE = (
    *("error during autotuning", "Exception ...for benchmark choice", "Exception ignored "),
    *("--- Logging error ---", "WON'T CONVERT"),
)
HARMLESS_IF_AFTER = (
    *("Ignoring this choice", "Retrying in ", "Trying to resume download", ", retrying"),
    *("; retrying", ". Retrying", "^Retrying", "will retry", "skipping batch"),
    "attempting to recover from OOM",
)

# A line that is logged as an error, and has one of these, is not a fatal line.
HARMLESS_COMPLAINTS = (
    *("Unable to register cu", "failed call to cuInit", "pip's dependency resolver", "wandb: "),
    *("ignored", "ignoring", "skipping", "skipped", "falling back", "fall back", "fallback"),
    *("continuing", "retry", "trying again", "disabling", "optimizer failed", "layout failed"),
    *("couldn't chdir", "slow_operation_alarm", "unable to add task", " in cpuinfo"),
    *("@ 0x...] ", "no version information available"),
)

# The job says that its training is over.
TRAINING_ENDED = (
    *("Training ...is done", "Training complete", "Training finished", "Finished training"),
    *("Training done", "Done training", "Training is over", "Trainer.fit` stopped"),
    *("'train_runtime'", "Total training time"),
)
# What a helper thread dies of when the process ends under it.
SHUTDOWN_ERRORS = (
    *("ConnectionResetError", "ConnectionRefusedError", "BrokenPipeError", "EOFError"),
    *("handle is closed", "Bad file descriptor", "interpreter shutdown", "on closed file"),
    "No such file or directory$",
)
