"""`search`."""

import os
import shlex
from argparse import Namespace

from tune_sr.commands.compare import show
from tune_sr.launch import launch
from tune_sr.spec.space import load_space
from tune_sr.store.run import Run, default_location


def main(arguments: Namespace) -> None:
    space = load_space(arguments.space, arguments.set)
    out = arguments.out or default_location(arguments.space)
    results = launch(space, Run(out), arguments.address)
    print()
    show(results)
    folder = out.partition("?")[0] if "://" in out else os.path.normpath(out)
    run = shlex.quote(
        out if "://" in out else os.path.join(".", folder) if folder.startswith("-") else folder
    )
    print(
        f"\nThe report is {folder.rstrip('/')}/report.html. Next:\n"
        f"  tensorboard --logdir {shlex.quote(folder.rstrip('/') + '/tensorboard')}\n"
        f"  python -m tune_sr predict {run} --input FILE --output predicted.root\n"
        f"  python -m tune_sr export {run} --output model.onnx"
    )
