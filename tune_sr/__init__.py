"""Tune and prune neural networks for calorimeter super-resolution and classification.

The names in `__all__` are the public interface. Every module below this one is private.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tune_sr.errors import InputError, SearchError
from tune_sr.training.run_manager import RunManager

if TYPE_CHECKING:
    from tune_sr.data.loading.events import Events
    from tune_sr.results.public import Results

__all__ = ["InputError", "RunManager", "SearchError", "dataset", "load", "search"]

_Path = str | os.PathLike[str]


def search(
    space: _Path | Mapping[str, Any],
    out: _Path | None = None,
    *,
    address: str | None = None,
    force: bool = False,
    trust_code: bool = False,
) -> "Results":
    """Run, resume or extend a search.

    Args:
        space: A YAML file, or a mapping with the same keys. That may hold classes, functions, modules,
            Datasets, arrays and DataFrames in place of their names and files.
        out: The run's folder or s3:// URI. By default runs/<the space file's stem>.
        address: A Ray cluster's HOST:PORT, or "auto". By default RAY_ADDRESS, or a Ray of its own.
        force: Replace the run's space.yaml, tables and report even if they were edited, or are not tune_sr's.
        trust_code: Run the code that someone else's search stored in the run.
    """
    from tune_sr.cli.search import search_on_ray
    from tune_sr.results.public import Results
    from tune_sr.store.run import Run, default_location
    from tune_sr.study.launch import Consent
    from tune_sr.study.space import load_space

    loaded = load_space(space)
    run = Run(out or default_location(space))
    search_on_ray(loaded, run, address, Consent(force, trust_code))
    return Results(run, trust_code=trust_code)


def load(run: _Path, *, trust_code: bool = False) -> "Results":
    """Open a run, finished or not. Its tables need neither Ray nor torch.

    Args:
        run: The folder or the s3:// URI that `search` wrote.
        trust_code: Let `model()` run the code that someone else's search stored in the run.
    """
    from tune_sr.results.public import Results
    from tune_sr.store.run import Run

    return Results(Run(run), trust_code=trust_code)


def dataset(space: _Path | Mapping[str, Any]) -> "Events":
    """Return all events of `data.inputs` and `data.targets` in file order, as a Dataset of raw tensors.

    Args:
        space: A YAML file, or a mapping with the same keys.
    """
    from tune_sr.data.selection.pairs import open_pairs
    from tune_sr.data.splitting.splits import open_samples
    from tune_sr.store.code import UserCode, find_code
    from tune_sr.study.space import load_space
    from tune_sr.tasks import task_named

    loaded = load_space(space)
    settings = loaded.settings
    pairs = open_pairs(settings.data, task_named(settings.task).roles, settings.seed)
    return open_samples(settings.data, settings.seed, pairs, UserCode(find_code(loaded)).load)["main"]
