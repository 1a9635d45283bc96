"""Read `data.samples`, in which each tree or set of files is a class."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tune_sr.data.decoding.chunks import entry_ranges
from tune_sr.data.layout import Layout
from tune_sr.data.selection.cuts import Branches, FileSet, reserved_branches
from tune_sr.data.selection.expressions import Expression
from tune_sr.data.selection.request import Request, Roles
from tune_sr.data.selection.wildcards import cached_inputs
from tune_sr.data.storage.cache import Cached, cached_column
from tune_sr.errors import InputError
from tune_sr.spec.data import Data, Sample, Source

_Entries = dict[tuple[str, str], np.ndarray]  # a flag for each entry that is used, by file and tree


def open_classes(
    sample: Sample, key: str, settings: Data, roles: Roles, texts: tuple[str, ...]
) -> tuple[Cached, Cached, Cached | None, Cached | None, tuple[FileSet, ...]]:
    """Return the fields of a `Pair`, with the events of one class after those of another."""
    if roles.targets != "labels":
        raise InputError(f"{key}.samples: makes each sample a class. Set task: classification, or remove it.")
    used: dict[str, _Entries] = {}
    file_sets = [_open_class(name, sample, key, settings, roles, used) for name in sample.samples or {}]
    reserved = tuple(
        name for one in file_sets for name in reserved_branches(one.branches, one.weight, settings, one.key)
    )
    file_sets = [replace(one, inputs=replace(one.inputs, reserved=reserved)) for one in file_sets]
    inputs = cached_inputs([(one.inputs, one.kept) for one in file_sets])
    labels, weights = _labels(file_sets, inputs, texts), _weights(file_sets, inputs)
    return inputs, labels, weights, _kept(file_sets, inputs), tuple(file_sets)


def _open_class(
    name: str, sample: Sample, key: str, settings: Data, roles: Roles, used: dict[str, _Entries]
) -> FileSet:
    assert sample.samples is not None
    own, key = sample.samples[name], f"{key}.samples.{name}"
    source = sample.inputs or settings.inputs or Source()
    source = source.model_copy(update={"files": own.files, "tree": own.tree or source.tree})
    request = Request(source, roles.inputs, "data.inputs", files_key=key)
    branches = Branches([request])
    kept = branches.passing({"data.cut": settings.cut, f"{key}.cut": own.cut})
    counts: dict[tuple[str, str], int] = {}
    for entries, selection in entry_ranges(request):
        counts[entries.path, selection.tree] = entries.start + len(entries)
    ends = np.cumsum(list(counts.values()))
    flags = np.broadcast_to(True, ends[-1]) if kept is None else kept.column
    used[key] = dict(zip(counts, np.split(flags, ends[:-1]), strict=True))
    _refuse_two_classes(used, key)
    weight = settings.weight_of(sample) if own.weight is None else own.weight
    assert not isinstance(weight, Source)
    tree = next(iter(counts))[1]
    weight = None if weight is False else weight
    return FileSet(key, request, None, branches, kept, name, tree, own.cut, weight, int(ends[-1]))


def _refuse_two_classes(used: dict[str, _Entries], key: str) -> None:
    for other, entries in used.items():
        for path, tree in entries.keys() & used[key].keys() if other != key else ():
            if (entries[path, tree] & used[key][path, tree]).any():
                raise InputError(
                    f"{other} and {key} both take the same events of {path}, and an event has one class. "
                    "Give them different files, trees or cuts."
                )


def _labels(file_sets: Sequence[FileSet], inputs: Cached, texts: tuple[str, ...]) -> Cached:
    codes = [(texts.index(str(one.name)), one.events) for one in file_sets]
    return cached_column(
        f"classes {codes} of {texts}",
        [inputs],
        lambda: (np.full(events, code, np.int64) for code, events in codes),
        Layout(("label",), ((),), texts=texts),
    )


def _weights(file_sets: Sequence[FileSet], inputs: Cached) -> Cached | None:
    """Return all events' weights, or None if no class has any. A class without weights gets ones."""
    if all(one.weight is None for one in file_sets):
        return None

    def values() -> Iterator[np.ndarray]:
        for one in file_sets:
            weight, key = one.weight, f"{one.key}.weight"
            if isinstance(weight, str) and one.branches.names_in(weight, key):
                yield one.branches.weights(weight, one.kept, key).column
                continue
            number = Expression(weight, key)({}) if isinstance(weight, str) else weight
            if number is not None and not (np.asarray(number).dtype.kind in "if" and np.isfinite(number)):
                raise InputError(f"{key}: must give one finite number for each event.")
            yield np.full(one.events, 1.0 if number is None else float(number))

    return cached_column(f"weights {[one.weight for one in file_sets]}", [inputs], values)


def _kept(file_sets: Sequence[FileSet], inputs: Cached) -> Cached | None:
    if all(one.kept is None for one in file_sets):
        return None
    flags = [np.ones(one.entries, bool) if one.kept is None else one.kept.column for one in file_sets]
    return cached_column("cuts of the classes", [inputs], lambda: flags)
