"""The learning tasks. Each is a folder here, whose `__init__` defines its `TASK`."""

import importlib

from tune_sr.errors import InputError, suggest
from tune_sr.tasks.base import Task

TASKS = ("super_resolution", "classification", "regression")  # the folders here, and the values of `task`


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"unknown name {name!r}. {suggest(name, TASKS)}")
    return importlib.import_module(f"{__name__}.{name}").TASK
