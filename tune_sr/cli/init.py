"""Run `init`: look at data files, and write a space for them."""

import json
import os
import re
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_sr.cli.output import Outputs
from tune_sr.cli.recipes import recipe
from tune_sr.data.inference.discover import Options, discover
from tune_sr.data.inference.discovery import Discovery
from tune_sr.data.inference.tables import relative
from tune_sr.errors import InputError, listing, printable
from tune_sr.spec.paths import expand, natural
from tune_sr.store.code import UserCode, find_code
from tune_sr.study.opening import open_data
from tune_sr.study.space import load_space
from tune_sr.support.json_values import Json
from tune_sr.support.remote import is_url
from tune_sr.tasks import TASKS, task_named
from tune_sr.tasks.base import Proposal

if TYPE_CHECKING:
    from tune_sr.training.problem import Problem

SAMPLE = Path(__file__).parent.parent / "sample"
_TARGET = Path("space.yaml")
_FORMS = "docs/data.md has the forms, hit lists too."

_WIDTH = 110

_TEMPLATE = """\
# Run this with: python -m tune_sr search space.yaml
{remarks}task: {task}
data:                                 # paths are relative to this file
{data}  split: {{validation: 0.15, test: 0.15}}
{recipe}"""


def main(arguments: Namespace) -> None:
    role = task_named(arguments.task).roles.targets if arguments.task else None
    options = Options(
        _files(arguments.files), _samples(arguments.sample), arguments.target, arguments.tree, role
    )
    if options.samples and (options.files or options.targets or options.has_classes is False):
        raise InputError(
            "--sample makes a classifier of whole files. Name every file as --sample NAME=FILE, "
            "and leave out --target and --task."
        )
    outputs = Outputs(force=arguments.force, inputs=options.paths)
    outputs.check(_TARGET)
    if options.paths:
        text = _space_for(options, arguments.task)
    elif arguments.target or arguments.task or arguments.tree:
        raise InputError("--target, --task and --tree need the files that they are about. Name those first.")
    else:
        text = (SAMPLE / "quickstart.yaml").read_text(encoding="utf-8")
        text = re.sub(
            r"sample_\w+\.root", lambda match: json.dumps(str(SAMPLE / match[0]), ensure_ascii=False), text
        )
    with outputs.writing(_TARGET) as temporary:
        temporary.write_text(text, encoding="utf-8")
    print(f"Wrote {_TARGET}. Next: python -m tune_sr search {_TARGET}")


def _files(patterns: list[str]) -> list[str]:
    return sorted(expand(patterns, Path.cwd()), key=natural)


def _samples(arguments: list[str]) -> dict[str, list[str]]:
    """Return each class's files. A file without a name belongs to the class before it."""
    patterns: dict[str, list[str]] = {}
    name = ""
    for argument in arguments:
        before, equals, pattern = argument.partition("=")
        if equals and not (os.path.exists(argument) or is_url(before)):
            name, argument = before, pattern
        if not (name and argument):
            raise InputError(f"--sample: write NAME=FILE, as in signal=higgs.root, not '{before}{equals}'.")
        patterns.setdefault(name, []).append(argument)
    if len(patterns) == 1:
        raise InputError(f"--sample: {name} is the only class. Add another, as in background=FILE.")
    return {name: _files(own) for name, own in patterns.items()}


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _space_for(options: Options, wanted: str | None) -> str:
    found = discover(options, _say)
    task, proposal = _best_proposal(found, [wanted] if wanted else list(TASKS))
    remarks = [*found.remarks, *filter(None, [proposal.guess])]
    for remark in remarks:
        _say(remark)
    data = {"inputs": proposal.inputs, "targets": proposal.targets} | found.further | proposal.further
    data = {key: value for key, value in data.items() if value}
    sources = [proposal.inputs, proposal.targets, *data.get("samples", {}).values()]
    used = {path for source in sources for path in source.get("files", [])}
    if unused := [path for path in found.files if path not in used]:
        raise InputError(
            f"cannot tell what {listing(unused, 3)} is for. "
            f"Leave it out, or write the space by hand; {_FORMS}"
        )
    problem = _check(task, data)
    return _TEMPLATE.format(
        remarks="".join(map(_comment, remarks)),
        task=task,
        data="".join(_entry(key, value) for key, value in data.items()),
        recipe=recipe(problem.task, problem.settings, problem.summary),
    )


def _check(task: str, data: Json) -> "Problem":
    """Put the data through the checks of `check`, and return what they have found out about it."""
    # This imports torch, for which a question to the user need not wait.
    from tune_sr.study.checks.prepare import prepare

    space = load_space({"task": task, "data": data})
    code = UserCode(find_code(space))
    opened = open_data(space, code)
    problem, splits = prepare(space, opened, code)
    for line in opened.cutflow(splits):
        _say(line)
    summary = problem.summary
    events = sum(summary.events.values())
    inputs = str(summary.inputs)
    if len(inputs) > _WIDTH:
        inputs = f"{len(summary.inputs.names)} branches ({summary.inputs.size:,} numbers)"
    _say(f"Task: {task}, from {inputs} to {summary.targets}, on {events:,} events.")
    return problem


def _best_proposal(found: Discovery, tasks: list[str]) -> tuple[str, Proposal]:
    proposals = [(name, proposal) for name in tasks if (proposal := task_named(name).propose(found))]
    if not proposals:
        raise InputError(
            f"--task {tasks[0]} does not suit what is to be predicted in these files. Leave it out, "
            "or name another --target."
        )
    return min(proposals, key=lambda named: named[1].guess is not None)


def _comment(text: str) -> str:
    """Return the text as lines of a YAML comment, which no name from a file can end."""
    lines = textwrap.wrap(printable(" ".join(text.split())), _WIDTH - 2, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def _entry(key: str, value: Any) -> str:
    """Return one key of `data` as YAML."""
    if key == "samples":
        return "  samples:\n" + "".join(
            f"    {_quoted(name)}: {_source(own)}\n" for name, own in value.items()
        )
    if key == "cylinder" and isinstance(value, list) and isinstance(value[0], list):
        return "  cylinder:\n" + "".join(f"    - {_quoted(edges)}\n" for edges in value)
    return f"  {key}: {_source(value) if key in ('inputs', 'targets') else _quoted(value)}\n"


def _source(source: Json) -> str:
    """Return a source in YAML's flow style, with a long list of branches on further lines."""
    values = dict(source)
    if "files" in values:
        values["files"] = [relative(path) for path in values["files"]]
    pairs = []
    for key, value in values.items():
        text = _quoted(value[0] if key in ("files", "branch") and len(value) == 1 else value)
        if key in ("branch", "length") and len(text) > 4 * _WIDTH:
            # The indented form has one item on each line, so no line is broken inside a name.
            items = [line.strip() for line in _quoted(value, indent=0).split("\n")]
            lines = [items[0], ""]
            for item in items[1:]:
                if lines[-1] and len(lines[-1] + item) > _WIDTH - 6:
                    lines.append("")
                lines[-1] += f" {item}"
            text = "\n   ".join(lines)
        pairs.append(f"{key}: {text}")
    return f"{{{', '.join(pairs)}}}"


def _quoted(value: Any, indent: int | None = None) -> str:
    """Return the value as JSON, whose quoting keeps any name a plain string in YAML."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return re.sub(r"[\x7f-\xa0\u2028\u2029\ufeff]", lambda match: f"\\u{ord(match[0]):04x}", text)
