"""Tune and prune neural networks for calorimeter super-resolution and classification.

The names in `__all__` are the public interface. Every module below this one is private.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tune_sr.errors import InputError, SearchError
from tune_sr.training.run_manager import RunManager

if TYPE_CHECKING:
    from tune_sr.data.events import Events
    from tune_sr.results import Results

__all__ = ["InputError", "RunManager", "SearchError", "dataset", "load", "search"]

_Path = str | os.PathLike[str]


def search(
    space: _Path | Mapping[str, Any], out: _Path | None = None, *, address: str | None = None
) -> "Results":
    """Run, resume or extend a search. `out` defaults to runs/<the space file's stem>."""
    from tune_sr.launch import launch
    from tune_sr.spec.space import load_space
    from tune_sr.store.run import Run, default_location

    return launch(load_space(space), Run(out or default_location(space)), address)


def load(run: _Path) -> "Results":
    """Open a run, finished or not. Its tables need neither Ray nor torch."""
    from tune_sr.results import Results
    from tune_sr.store.run import Run

    return Results(Run(run))


def dataset(space: _Path | Mapping[str, Any]) -> "Events":
    """All events of `data.inputs` and `data.targets` in file order, as a torch Dataset of raw tensors."""
    from tune_sr.data.pairs import open_pairs
    from tune_sr.problem import Code, open_samples
    from tune_sr.spec.code import find_code
    from tune_sr.spec.space import load_space

    loaded = load_space(space)
    return open_samples(loaded.settings, open_pairs(loaded.settings), Code(find_code(loaded)))["main"]
