"""Try a user's models in a process of their own, before the driver builds and runs them for its checks.

One that hangs, crashes or exits there would do the same to the driver. It is left to its trials.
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
    """How many of `some_draws` came back, with an error or without. None for all."""
    drawn = some_draws(settings.model)
    if sys.platform != "linux" or not any(is_code(values["name"]) for values in drawn):
        return None
    timeout = settings.search.trial_timeout or _SECONDS_TO_BUILD
    limits = (max(timeout, _SECONDS_TO_RUN), min(timeout, _SECONDS_TO_RUN))
    heard, told = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forks beside threads
        child = os.fork()
    if not child:
        _rehearse(models, drawn, told)
    os.close(told)
    try:
        for count in range(len(drawn)):
            if not all(select.select([heard], [], [], limit)[0] and os.read(heard, 1) for limit in limits):
                return count
        return None
    finally:
        os.close(heard)
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _rehearse(models: ModelFactory, drawn: list[Json], told: int) -> NoReturn:
    """It writes a byte once a model is built, and another once it has run."""
    try:
        torch.set_num_threads(1)  # the others did not come along
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        faulthandler.disable()
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        for values in drawn:
            model = None
            with suppress(Exception):
                model = models.construct(values)
            os.write(told, b".")
            with suppress(Exception):
                if model is not None:
                    models.try_out(model)
                    training_only(model, models.example)
            os.write(told, b".")
    finally:
        os._exit(0)
