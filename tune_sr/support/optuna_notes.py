"""Keep Optuna's notes off the terminal without changing its settings for the calling program."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import optuna


@contextmanager
def quiet_optuna() -> Iterator[list[logging.LogRecord]]:
    """Silence Optuna for a block, and yield the list that collects the warnings which it logs."""
    verbosity, logger = optuna.logging.get_verbosity(), logging.getLogger("optuna")
    handlers, propagates, collector = logger.handlers, logger.propagate, BufferingHandler(sys.maxsize)
    logger.handlers, logger.propagate = [collector], False
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield collector.buffer
    finally:
        logger.handlers, logger.propagate = handlers, propagates
        optuna.logging.set_verbosity(verbosity)
