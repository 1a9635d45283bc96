"""The errors that users see, and helpers for wording them."""

import difflib
import errno
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake in the command, the space or the data. The command exits with status 2."""


class SearchError(RuntimeError):
    """Work that could not be finished. The command exits with status 1."""


def is_full(error: OSError) -> bool:
    """Whether a disk takes no more: it is full, over its quota, or read-only."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, if one is near, and one with all of them."""
    names = list(valid)
    lowered = {known.lower(): known for known in names}
    near = difflib.get_close_matches(str(name).lower(), lowered, n=1, cutoff=0.5)
    guess = f"Did you mean '{lowered[near[0]]}'? " if near else ""
    return f"{guess}Choose from: {listing(names)}."


def listing(names: Iterable[object], most: int = 40) -> str:
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "(none)") + more


def printable(text: str) -> str:
    """Without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise InputError(
            f"{purpose} needs the package '{module}'. Install tune-sr's extra [{extra}]: "
            f'in a clone, pip install ".[{extra}]".'
        ) from None
