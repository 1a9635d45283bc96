"""Read files that a run has not seen, in the way that it read its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tune_sr.data.decode import distinct_texts, is_empty
from tune_sr.data.derived import Branches
from tune_sr.data.events import FileEvents
from tune_sr.data.pairs import open_pair
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Tree
from tune_sr.data.select import Request, padded_length
from tune_sr.data.splits import Split
from tune_sr.errors import InputError, listing
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import Sample, Source


@dataclass(frozen=True)
class NewEvents:
    split: Split  # those that pass the run's cut, with its weights
    binned: np.ndarray | None  # for each of them, the value to bin by


def open_events(
    stored: StoredRun, inputs: list[str], targets: list[str] | None, binned_by: str | None
) -> NewEvents:
    """Without `targets`, they are in the inputs' files. Both are decoded into the cache, like a search's."""
    data, summary, roles = stored.settings.data, stored.summary, stored.task.roles
    for_targets = replace(_request(stored, "targets", targets or inputs), lenient=False)
    coarsens = targets is None and data.inputs is not None and data.inputs.coarsen
    for_inputs = for_targets if coarsens else _request(stored, "inputs", inputs)
    texts = summary.targets.texts
    if roles.targets == "labels":
        _refuse_unknown(distinct_texts(for_targets) - set(texts), summary.class_names)
    weight = data.weight.branch[0] if isinstance(data.weight, Source) and data.weight.branch else data.weight
    sample = Sample(
        inputs=data.inputs if coarsens else for_inputs.source,
        targets=for_targets.source,
        weight=weight or False,
    )
    pair = open_pair(sample, "main", data, roles, texts)
    for found, wanted in ((pair.inputs.layout, summary.inputs), (pair.targets.layout, summary.targets)):
        if found.sizes != wanted.sizes or found.texts != wanted.texts:
            raise InputError(
                f"these files hold {found}, but the run was trained on {wanted}. Name files of the same form."
            )
    split = Split(FileEvents(pair), np.arange(len(pair.inputs)))
    if roles.targets == "labels":
        _refuse_unknown(
            set(np.unique(split.all_labels()).tolist()) - set(summary.classes), summary.class_names
        )
    branches = Branches([replace(for_inputs, lenient=False), for_targets])
    return NewEvents(split, branches.weights(binned_by, pair.kept, "--bin").column if binned_by else None)


def _refuse_unknown(labels: set, classes: Sequence[object]) -> None:
    if labels:
        raise InputError(
            f"these files have the labels {listing(sorted(labels), 5)}, which the run does not know. "
            f"Its classes are {listing(classes, 10)}. Take those events out."
        )


def _request(stored: StoredRun, side: str, files: list[str]) -> Request:
    for path in files:
        with open_file(path) as trees:
            if is_empty(trees):
                continue
            request = request_like_the_runs(stored, side, path, trees)
        source, own = request.source, getattr(stored.settings.data, side)
        if request.role == "labels":  # they may be flags, of which the run's layout keeps one name
            source = source.model_copy(
                update={"shape": None}
                | ({"branch": own.branch} if own and own.branch and source.branch else {})
            )
        return replace(request, source=source.model_copy(update={"files": files}))
    raise InputError(f"there are no events in {listing(files, 3)}.")


def holds(trees: dict[str, Tree], names: Sequence[str]) -> bool:
    return any(all(tree.named(name) for name in names) for tree in trees.values())


def request_like_the_runs(
    stored: StoredRun, side: str, path: str, trees: dict[str, Tree], tree: str | None = None
) -> Request:
    """Return the request that reads a file as the run's own were read. `tree` is the user's choice."""
    data, layout, usual = stored.settings.data, getattr(stored.summary, side), stored.header.trees[side]
    own: Source | None = getattr(data, side)
    hits = own.hits if own else None
    branches = {name for one in trees.values() for name in one.columns if one.entries(name)}
    is_named = holds(trees, layout.names) or (len(branches) > 1 and not data.dataset)
    lengths = {name: length for name in layout.names if own and (length := padded_length(own, name))}
    source = Source(
        files=[path],
        tree=tree or (usual if usual and usual in trees else None),
        branch=list(layout.names) if is_named and not hits else None,
        shape=[list(shape) or [1] for shape in layout.shapes],
        hits=hits,
        length=lengths or None,
        fill=own.fill if own else 0,
    )
    # A cut may have been what kept such events from the search.
    return Request(source, getattr(stored.task.roles, side), f"the run's data.{side}", lenient=bool(data.cut))
