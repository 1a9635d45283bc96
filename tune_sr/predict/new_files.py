"""Read files that a run has not seen, in the way that it read its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from tune_sr.data.decoding.centring import centre_steps
from tune_sr.data.decoding.chunks import distinct_texts, is_empty
from tune_sr.data.loading.events import FileEvents
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Tree
from tune_sr.data.selection.identifiers import is_metadata
from tune_sr.data.selection.pairs import open_pair
from tune_sr.data.selection.request import Request
from tune_sr.data.selection.shapes import padded_length
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.marked_targets import refuse_marked_targets
from tune_sr.errors import InputError, listing, suggest
from tune_sr.predict.seen_events import Seen, seen_by
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import Sample, Source
from tune_sr.tasks.scorer import takes


@dataclass(frozen=True)
class NewFiles:
    inputs: list[str]
    targets: list[str] | None = None  # by default in the inputs' files
    samples: Sequence[tuple[str, list[str]]] = ()  # files that the user has named the class of
    tree: str | None = None


@dataclass(frozen=True)
class NewEvents:
    split: Split  # the events that pass the run's cut, except those of its training and validation
    binned: np.ndarray | None  # for each of them, the value to bin by
    seen: Seen


def sample_in(stored: StoredRun, files: NewFiles) -> Sample:
    """Return the settings that read these files as the run read its own."""
    has_classes = stored.settings.data.samples or files.samples
    return _with_classes(stored, files) if has_classes else _with_targets(stored, files)


def open_events(stored: StoredRun, sample: Sample, binned_by: str | None) -> NewEvents:
    """Decode the files into the cache, as a search does, and leave out the events that the run has used."""
    data, summary, roles = stored.settings.data, stored.summary, stored.task.roles
    if data.extras and not takes(stored.scorer.own_metric, "extras"):  # only training needed them
        data = data.model_copy(update={"extras": None})
    pair = open_pair(sample, "main", data, roles, summary.targets.texts, stored.settings.seed)
    events = FileEvents(pair)
    _refuse_other_form(events, stored)
    seen = seen_by(stored, pair)
    events._groups = seen.groups
    split = Split(events, seen.unseen)
    refuse_marked_targets([split], roles.targets)
    if roles.targets == "labels":
        unknown = set(np.unique(split.all_labels()).tolist()) - set(summary.classes)
        _refuse_unknown(unknown, summary.class_names)
    return NewEvents(split, pair.computed(binned_by, "--bin")[seen.unseen] if binned_by else None, seen)


def _with_targets(stored: StoredRun, files: NewFiles) -> Sample:
    data, summary = stored.settings.data, stored.summary
    for_targets = _request(stored, "targets", files.targets or files.inputs, files.tree)
    coarsens = files.targets is None and data.inputs is not None and data.inputs.coarsen
    if stored.task.roles.targets == "labels":
        unknown = distinct_texts(for_targets) - set(summary.targets.texts)
        _refuse_unknown(unknown, summary.class_names)
    weight = data.weight.branch[0] if isinstance(data.weight, Source) and data.weight.branch else data.weight
    return Sample(
        inputs=data.inputs if coarsens else _request(stored, "inputs", files.inputs, files.tree).source,
        targets=for_targets.source,
        weight=weight or False,
    )


def _with_classes(stored: StoredRun, files: NewFiles) -> Sample:
    """Give each of the run's `data.samples` its new files. A class without any is left out."""
    data = stored.settings.data
    if not data.samples or files.targets:
        raise InputError(
            "--sample is for a run with data.samples, and --target for one without. Remove the other option."
        )
    found: dict[str, list[str]] = {name: [] for name in data.samples}
    for name, paths in files.samples:
        if name not in found:
            raise InputError(f"--sample: the run has no class '{name}'. {suggest(name, found)}")
        found[name] += paths
    for path in files.inputs:
        for name in _classes_in(stored, path):
            found[name].append(path)
    samples, inputs = {}, None
    for name, paths in found.items():
        if paths:
            inputs = _request(stored, "inputs", paths, files.tree, f"samples.{name}").source
            samples[name] = data.samples[name].model_copy(update={"files": paths, "tree": inputs.tree})
    if inputs is None:
        raise InputError(f"there are no events in {listing(files.inputs, 3)}.")
    inputs = inputs.model_copy(update={"files": None, "tree": None})
    return Sample.model_construct(inputs=inputs, samples=samples, weight=data.weight or False)


def _classes_in(stored: StoredRun, path: str) -> list[str]:
    """Return the classes that a file holds, going by its trees and, where those do not tell, by its name."""
    samples = stored.settings.data.samples or {}
    with open_file(path) as trees:
        if is_empty(trees):
            return []
    found = []
    for tree in trees:
        names = [name for name in samples if stored.header.trees[f"samples.{name}"] == tree]
        if any(samples[name].files != samples[names[0]].files for name in names):
            by_path = [name for name in names if path in samples[name].files]
            file_names = {name: [PurePath(own).name for own in samples[name].files] for name in names}
            named = by_path or [name for name in names if PurePath(path).name in file_names[name]]
            names = named if all(samples[name].files == samples[named[0]].files for name in named) else []
        found += names
    if not found:
        raise InputError(
            f"cannot tell which of the classes {listing(samples, 10)} is in {path}. "
            "Name it with --sample NAME=FILE, in place of --input."
        )
    return found


def _refuse_other_form(events: FileEvents, stored: StoredRun) -> None:
    summary = stored.summary
    for found, wanted in zip(events.layouts, (summary.inputs, summary.targets), strict=True):
        if found.sizes != wanted.sizes or found.texts != wanted.texts:
            raise InputError(
                f"these files hold {found}, but the run was trained on {wanted}. Name files of the same form."
            )


def _refuse_unknown(labels: set, classes: Sequence[object]) -> None:
    if labels:
        raise InputError(
            f"these files have the labels {listing(sorted(labels), 5)}, which the run does not know. "
            f"Its classes are {listing(classes, 10)}. Take those events out."
        )


def _request(stored: StoredRun, side: str, files: list[str], tree: str | None, role: str = "") -> Request:
    """Return the request for these files. The tree defaults to `Header.trees[role or side]`."""
    for path in files:
        with open_file(path) as trees:
            usual = stored.header.trees[role or side]
            if is_empty(trees, tree or usual):
                continue
            request = request_like_the_runs(
                stored, side, path, trees, tree or (usual if usual in trees else None)
            )
        source, own = request.source, getattr(stored.settings.data, side)
        if request.role == "labels":  # they may be flags, of which the run's layout keeps one name
            branch = {"branch": own.branch} if own and own.branch and source.branch else {}
            source = source.model_copy(update={"shape": None} | branch)
        return replace(request, source=source.model_copy(update={"files": files}))
    raise InputError(f"there are no events in {listing(files, 3)}.")


def holds(trees: dict[str, Tree], names: Sequence[str]) -> bool:
    return any(all(tree.named(name) for name in names) for tree in trees.values())


def request_like_the_runs(
    stored: StoredRun, side: str, path: str, trees: dict[str, Tree], tree: str | None = None
) -> Request:
    """Return the request that reads a file as the run's own were read. `tree` is the user's choice."""
    data, layout, roles = stored.settings.data, getattr(stored.summary, side).image, stored.task.roles
    usual = {name for key, name in stored.header.trees.items() if key == side or key.startswith("samples.")}
    present = sorted(name for name in usual if name and name in trees)
    own: Source | None = getattr(data, side)
    hits = own.hits if own else None
    branches = {name for one in trees.values() for name in one.columns if one.entries(name)}
    is_named = holds(trees, layout.names) or (len(branches) > 1 and not data.dataset)
    lengths = {name: length for name in layout.names if own and (length := padded_length(own, name))}
    source = Source(
        files=[path],
        tree=tree or next(iter(present), None),
        branch=list(layout.names) if is_named and not hits else None,
        shape=[list(shape) or [1] for shape in layout.planes or layout.shapes],
        hits=hits,
        length=lengths or None,
        fill=own.fill if own else 0,
    )
    # If the tree that held all the run's events is there, it is read. A class's tree has no such priority.
    if not tree and (data.targets is None or not present):
        names = source.hit_branches or source.branch or []
        fitting = [key for key, one in trees.items() if not is_metadata(key) and all(map(one.named, names))]
        choices = fitting if names and len(present) < 2 else present
        if len(choices) > 1:
            raise InputError(f"{path}: the trees {listing(choices)} hold the {side}. Choose one with --tree.")
    steps = centre_steps(data.inputs, data.targets) if roles.two_grids else ()
    return Request(source, getattr(roles, side), f"the run's data.{side}", centre_steps=steps)
