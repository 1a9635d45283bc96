"""Cache what is slow to learn about a local file, since one command opens the same file many times."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from tune_sr.support.remote import stamp

T = TypeVar("T")

_MOST = 2  # a file of inputs, and one of targets
_recent: dict[tuple[Any, ...], Any] = {}


def remembered(path: str, make: Callable[[], T], variant: object = None) -> T:
    """Return what `make` returns, which is called only if the file is new or has changed."""
    key = (path, os.path.abspath(path), variant, *stamp(path))
    _recent[key] = found = _recent.pop(key) if key in _recent else make()
    for old in list(_recent)[:-_MOST]:
        del _recent[old]
    return found
