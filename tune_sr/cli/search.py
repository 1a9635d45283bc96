"""Run `search`: start, resume or extend a search on Ray."""

import os
import shlex
from argparse import Namespace

from tune_sr.backends.ray.backend import RayBackend
from tune_sr.cli.compare import show
from tune_sr.cli.notebook import Notebook, in_notebook
from tune_sr.cli.progress import Terminal
from tune_sr.errors import redacted
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.spec.space import Space
from tune_sr.store.run import Run, default_location
from tune_sr.study.launch import Consent, launch
from tune_sr.study.space import load_space


def search_on_ray(space: Space, run: Run, address: str | None, consent: Consent) -> None:
    display: Notebook | Terminal = Notebook() if in_notebook() else Terminal()
    with display:
        launch(space, run, RayBackend(space.settings.resources, run, address), display, consent=consent)


def main(arguments: Namespace) -> None:
    space = load_space(arguments.space, arguments.set)
    out = arguments.out or default_location(arguments.space)
    run = Run(out)
    search_on_ray(space, run, arguments.address, Consent(arguments.force, arguments.trust_code))
    print()
    show(Tables(StoredRun(run)))
    argument = shlex.quote(_as_argument(out))
    folder = (run.location if "://" in out else os.path.normpath(out)).rstrip("/")
    print(
        f"\nThe report is {folder}/report.html. Next:\n"
        f"  tensorboard --logdir {shlex.quote(f'{folder}/tensorboard')}\n"
        f"  python -m tune_sr predict {argument} --input FILE --output predicted.root\n"
        f"  python -m tune_sr export {argument} --output model.onnx"
    )


def _as_argument(out: str) -> str:
    """Return the run's location in a form that is safe to print, and that cannot be taken for a flag."""
    if "://" in out:
        return redacted(out)
    folder = os.path.normpath(out)
    return os.path.join(".", folder) if folder.startswith("-") else folder
