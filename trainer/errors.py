"""The failures that the trainer explains without a traceback."""


class TrainerError(Exception):
    """A failure with a known cause and a next step."""

    exit_code = 1

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}\n  {advice}")


class InputError(TrainerError):
    """The settings, the data, the target or the output folder cannot be used as they are."""

    exit_code = 2
