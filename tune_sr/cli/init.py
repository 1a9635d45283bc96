"""`init`: look at data files, and write a space for them."""

import json
import os
import re
import textwrap
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from tune_sr.data.account import account
from tune_sr.data.discover import Discovery, discover, relative
from tune_sr.data.pairs import open_pairs
from tune_sr.errors import InputError, listing, printable
from tune_sr.spec.paths import expand, natural
from tune_sr.study.space import load_space
from tune_sr.support.json_values import Json
from tune_sr.tasks import TASKS, task_named
from tune_sr.tasks.base import Proposal

SAMPLE = Path(__file__).parent.parent / "sample"
_TARGET = Path("space.yaml")
_FORMS = "docs/data.md has the forms, hit lists too."

_MANY_EVENTS = 10_000

_TEMPLATE = """\
# Run this with: python -m tune_sr search space.yaml
{remarks}task: {task}
data:                                 # paths are relative to this file
  inputs: {inputs}
  targets: {targets}
{further}  split: {{validation: 0.15, test: 0.15}}
# model: {{name: my_model.py:MyNet}}    # your own; left out, a built-in one is chosen for the data
training:
  epochs: 10
{batch}  lr: {{loguniform: [1e-3, 3e-2]}}      # any value under model and training may be a distribution
search:
  trials: 6                           # for the dense network
pruning:
  sparsity: [0.5, 0.75, 0.875]        # cumulative, one round each
  trials: 1                           # with the last winner's values: one long trial beats several short ones
"""


def main(arguments: Namespace) -> None:
    if os.path.lexists(_TARGET):
        raise InputError(
            f"{_TARGET} exists already, and is left as it is. Move it, or run init in another folder."
        )
    if arguments.files:
        files = sorted(expand(arguments.files, Path.cwd()), key=natural)
        text = _space_for(files, arguments.target, arguments.task)
    elif arguments.target or arguments.task:
        raise InputError("--target and --task need the files that they are about. Name those first.")
    else:
        text = (SAMPLE / "quickstart.yaml").read_text(encoding="utf-8")
        text = re.sub(
            r"sample_\w+\.root", lambda match: json.dumps(str(SAMPLE / match[0]), ensure_ascii=False), text
        )
    with _TARGET.open("x", encoding="utf-8") as file:
        file.write(text)
    print(f"Wrote {_TARGET}. Next: python -m tune_sr search {_TARGET}")


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _space_for(files: list[str], targets: list[str], wanted: str | None) -> str:
    found = discover(files, _say, targets)
    if wanted and found.target:
        found.target = replace(found.target, has_classes=task_named(wanted).roles.targets == "labels")
    task, proposal = _best_proposal(found, [wanted] if wanted else list(TASKS))
    remarks = [*found.remarks, *filter(None, [proposal.guess])]
    for remark in remarks:
        _say(remark)
    further = proposal.further | (
        {"weight": found.weight} if found.weight and proposal.inputs is found.inputs else {}
    )
    used = [*proposal.inputs.get("files", []), *proposal.targets["files"]]
    if unused := [path for path in found.files if path not in used]:
        raise InputError(
            f"cannot tell what {listing(unused, 3)} is for. "
            f"Leave it out, or write the space by hand; {_FORMS}"
        )
    space = load_space(
        {"task": task, "data": {"inputs": proposal.inputs, "targets": proposal.targets} | further}
    )
    pairs = open_pairs(space.settings.data, task_named(task).roles)
    for line in account(space.settings.data, task_named(task).roles, pairs):
        _say(line)
    pair = pairs["main"]
    _say(f"Task: {task}, from {pair.inputs.layout} to {pair.targets.layout}, on {len(pair.inputs):,} events.")
    return _TEMPLATE.format(
        remarks="".join(map(_comment, remarks)),
        task=task,
        inputs=_flow(proposal.inputs),
        targets=_flow(proposal.targets),
        further="".join(f"  {key}: {json.dumps(value)}\n" for key, value in further.items()),
        batch="  batch_size: 256\n" if len(pair.inputs) > _MANY_EVENTS and not found.images else "",
    )


def _comment(text: str) -> str:
    """No name from a file can end it."""
    return "".join(f"# {line}\n" for line in textwrap.wrap(printable(" ".join(text.split())), 108))


def _best_proposal(found: Discovery, tasks: list[str]) -> tuple[str, Proposal]:
    proposals = [(name, proposal) for name in tasks if (proposal := task_named(name).propose(found))]
    if proposals:
        return min(proposals, key=lambda named: named[1].guess is not None)
    if not found.images:
        raise InputError(
            f"found neither images nor a table in these files. Write the space by hand; {_FORMS}"
        )
    raise InputError(
        f"found {len(found.images)} kinds of images: {listing(images.layout for images in found.images)}. "
        "Name just the files of one task."
    )


def _flow(source: Json) -> str:
    """YAML in flow style. JSON's quoting keeps any name a plain string."""
    values = dict(source)
    if len(values.get("branch", "")) == 1:
        values["branch"] = values["branch"][0]
    if "files" in source:
        files = [relative(path) for path in source["files"]]
        values["files"] = files[0] if len(files) == 1 else files
    pairs = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    return f"{{{', '.join(pairs)}}}"
