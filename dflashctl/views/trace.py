"""`-v`: the log of remote commands, as notices."""

import logging

from dflashctl.views.console import notice


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def show_remote_commands() -> None:
    logger = logging.getLogger("dflashctl")
    logger.handlers = [_Notices()]
    logger.setLevel(logging.DEBUG)
