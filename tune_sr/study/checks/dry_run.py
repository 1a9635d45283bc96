"""Try a user's models in a child process, before the driver builds and runs them for its checks.

A model that hangs, crashes or exits would do the same to the driver, so only its trials run it.
"""

import faulthandler
import os
import select
import signal
import sys
import warnings
from contextlib import suppress
from typing import NoReturn

import torch

from tune_sr.models.factory import ModelFactory, some_draws
from tune_sr.models.training_only import training_only
from tune_sr.spec.base import is_code
from tune_sr.spec.settings import Settings
from tune_sr.support.json_values import Json

_SECONDS_TO_RUN = 15.0  # on two events
_SECONDS_TO_BUILD = 300.0  # it may download its weights


def safe_draws(models: ModelFactory, settings: Settings) -> int | None:
    """Return how many of `some_draws` return or raise before one hangs or crashes. None means all."""
    drawn = some_draws(settings.model)
    if sys.platform != "linux" or not any(is_code(values["name"]) for values in drawn):
        return None
    timeout = settings.search.trial_timeout or _SECONDS_TO_BUILD
    limits = (max(timeout, _SECONDS_TO_RUN), min(timeout, _SECONDS_TO_RUN))
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
        child = os.fork()
    if not child:
        _try_in_child(models, drawn, writer)
    os.close(writer)
    try:
        for count in range(len(drawn)):
            if not all(select.select([reader], [], [], limit)[0] and os.read(reader, 1) for limit in limits):
                return count
        return None
    finally:
        os.close(reader)
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _try_in_child(models: ModelFactory, drawn: list[Json], writer: int) -> NoReturn:
    """Build and run each model in the child, and write a byte to the pipe after each of the two steps."""
    try:
        torch.set_num_threads(1)  # torch's other threads do not survive a fork
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        faulthandler.disable()
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        for values in drawn:
            model = None
            with suppress(Exception):
                model = models.construct(values)
            os.write(writer, b".")
            with suppress(Exception):
                if model is not None:
                    models.try_out(model)
                    training_only(model, models.example)
            os.write(writer, b".")
    finally:
        os._exit(0)
