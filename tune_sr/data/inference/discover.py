"""Find the inputs and the targets in files for which there is no space yet."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tune_sr.data.inference import images, names, samples, targets
from tune_sr.data.inference.cuts import Cut
from tune_sr.data.inference.discovery import Discovery, ImageSet, Target
from tune_sr.data.inference.features import event_weight, table_inputs
from tune_sr.data.inference.hits import binned_hits, refuse_rows_of_hits
from tune_sr.data.inference.images import Image
from tune_sr.data.inference.tables import Say, Table, grouped, joined, tables_in
from tune_sr.data.inference.targets import Answers
from tune_sr.data.select import Role
from tune_sr.errors import InputError, listing
from tune_sr.support.json_values import Json


@dataclass(frozen=True)
class Options:
    """What the user has said about the files."""

    files: Sequence[str] = ()
    samples: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each class's files
    targets: Sequence[str] = ()
    tree: str | None = None
    role: Role | None = None  # how the stated task reads its targets

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*self.files, *(path for own in self.samples.values() for path in own)]))

    @property
    def has_classes(self) -> bool | None:
        return None if self.role is None else self.role == "labels"


def discover(options: Options, say: Say) -> Discovery:
    """Look at the files, and say what they hold. Raise InputError to ask for what cannot be told."""
    found = Discovery()
    paths = options.paths
    trees = {path: tables_in(path, options.tree, say, found.remarks) for path in paths}
    found.files = [path for path in paths if trees[path]]
    tables = grouped(table for own in trees.values() for table in own)
    if not tables:
        raise InputError(f"no events in {listing(paths, 3)}.")
    classes = {
        name: samples.stated_sample(name, [table for path in own for table in trees[path]])
        for name, own in options.samples.items()
    }
    if not (classes or options.targets) and options.has_classes is not False:
        classes = samples.guessed_samples(tables)
    if classes:
        # A weight that only one class has is no longer among the columns of the joined files.
        own_trees = {name: _regrouped(table, trees) for name, table in classes.items()}
        _from_samples(own_trees, found, say)
    else:
        _from_branches(tables, options, found, say)
    found.remarks = list(dict.fromkeys(found.remarks))
    return found


def _regrouped(table: Table, trees: Mapping[str, list[Table]]) -> Table:
    return joined([own for part in table.parts for own in trees[part.path] if own.name == part.tree])


def _from_samples(classes: samples.Samples, found: Discovery, say: Say) -> None:
    table = joined(list(classes.values()))
    if len(set(table.parts)) < len(table.parts):
        raise InputError("--sample: two classes have the same events. Give each its own files.")
    codes = np.repeat(np.arange(len(classes)), [len(own) for own in classes.values()])
    answers = Answers(table, [], codes, list(classes))
    refuse_rows_of_hits(table, None)
    cut, first = Cut(codes), next(iter(classes.values()))
    arrays = images.arrays_in(table, ())[0]
    inputs = _inputs(table, first, arrays, answers, cut, found, say)
    found.inputs = {key: value for key, value in inputs.items() if key not in first.source}
    found.target = Target({}, has_classes=True, is_stated=True)
    sources = {}
    for name, own in classes.items():
        own_cut = Cut(np.zeros(len(own), int))
        further = {"weight": event_weight(own, own_cut), "cut": str(own_cut)}
        sources[name] = own.source | {key: value for key, value in further.items() if value}
    found.further["samples"] = sources
    found.remarks.append(f"The classes are the samples {listing(classes)}.")
    if any("weight" in source for source in sources.values()):
        found.remarks.append(
            "Each event counts by its sample's `weight`. Multiply that by the sample's normalisation if it "
            "lacks one, or remove it to count all events alike."
        )
    _add_cut(cut, found)


def _from_branches(tables: list[Table], options: Options, found: Discovery, say: Say) -> None:
    stated = options.targets
    arrays = {table: images.arrays_in(table, stated) for table in tables}
    pictures = [image for own, _ in arrays.values() for image in own]
    may_be_images = options.role in (None, "fine")
    is_plain = any(
        table.columns[name].is_scalar for table in tables for name in stated if name in table.columns
    )
    if stated and may_be_images and not is_plain:
        found.images = images.with_stated_target(pictures, stated, say)
        if found.images:
            return
    main = pictures[0].table if pictures else samples.main_table(tables)
    if len(pictures) < 2:
        samples.refuse_rivals(main, tables)
    choices = _choices(tables, pictures, options)
    taken = [(answers.table, name) for answers in choices for name in answers.branches]
    pictures = [image for image in pictures if (image.table, image.name) not in taken]
    if len(pictures) == 2 and not stated and may_be_images:
        pair = _image_sets(pictures, say)
        is_clear = not choices and len(samples.rivals_of(main, tables)) == 1
        if len(pair) == 2 and (is_clear or images.correlation(*pair) > images.SAME_EVENTS):
            found.images = pair
            return
    samples.refuse_rivals(main, tables)
    if len(choices) == 1:
        _with_target(tables, pictures, choices[0], options, found, say)
        return
    if not choices and len(pictures) == 1 and may_be_images:
        found.images = _image_sets(pictures, say)
        if len(found.images[0].layout.shapes[0]) > 1:
            return
    if may_be_images and not (choices or pictures) and (hits := binned_hits(main, False, found.remarks)):
        found.images = [images.image_set(main.source | {"hits": hits[0]})]
        found.further |= {"unit": "GeV"} if hits[1] else {}
        return
    refuse_rows_of_hits(main, None)
    raise targets.question(tables, choices, _note_on_arrays(main, pictures, arrays[main][1]))


def _image_sets(pictures: Sequence[Image], say: Say) -> list[ImageSet]:
    return sorted((own for image in pictures for own in images.sets_of(image, say)), key=images.fineness)


def _choices(tables: list[Table], pictures: Sequence[Image], options: Options) -> list[Answers]:
    """Return the stated target, or else all the likely ones."""
    if options.targets:
        return [targets.stated_answers(tables, options.targets, options.has_classes)]
    if options.role == "fine":
        return []
    guessed = targets.guessed_answers(tables, options.has_classes)
    return guessed or (targets.unnamed_labels(tables) if len(pictures) == 1 else [])


def _note_on_arrays(table: Table, pictures: Sequence[Image], points: list[str]) -> str:
    """Say what the arrays are, for the user who expected them to be taken as images."""
    if len(pictures) > 1:
        return (
            f"--target also takes one of the images: {listing(dict.fromkeys(own.name for own in pictures))}."
        )
    if pictures:
        return f"{pictures[0].name} is a flat list. To use it as an image, write the space with its `shape`."
    lists = [name for name in table.features if None in table.columns[name].shape]
    if points or 0 < len(lists) <= 10:
        return (
            f"{listing(points or lists, 3)}: these are lists of points, hits or particles, and not images. "
            "docs/data.md shows how hit lists become images."
        )
    return ""


def _with_target(
    tables: list[Table], pictures: list[Image], answers: Answers, options: Options, found: Discovery, say: Say
) -> None:
    if pictures:
        table = min(pictures, key=lambda image: int(np.prod(image.shape))).table
    else:
        table = samples.main_table([own for own in tables if len(own) == len(answers.table)])
        samples.refuse_rivals(table, tables)
    if len(table) != len(answers.table):
        raise InputError(
            f"there are {len(table)} images, but {len(answers.table)} values of {answers.branches[0]}. "
            "Name files that hold the same events."
        )
    is_meant = options.targets or names.is_plain_label(answers.branches[0])
    refuse_rows_of_hits(table, answers if is_meant else None)
    if answers.class_names:
        say(f"Labels {listing(answers.branches)}: {listing(answers.class_names, 12)}")
    cut = Cut(answers.classes)
    if answers.condition:
        cut.require(answers.condition, answers.classes < 0)
    weight = event_weight(table, cut)
    own = [image for image in pictures if image.table is table]
    found.inputs = _inputs(table, table, own, answers, cut, found, say, weight)
    source = answers.table.source | {"branch": answers.branches}
    found.target = Target(source, bool(answers.class_names), bool(options.targets))
    kind = "classes" if answers.class_names else "numbers"
    found.remarks.append(
        f"The target is {listing(answers.branches)}, as {kind}. `init --target BRANCH` chooses another."
    )
    if unused := [own.name for own in tables if own.name not in (table.name, answers.table.name)]:
        found.remarks.append(f"These trees are not read: {listing(unused, 10)}. `init --tree` chooses one.")
    if weight:
        found.further["weight"] = weight
        found.remarks.append(f"Each event counts by its {weight}. Remove `weight` to count all alike.")
    _add_cut(cut, found)


def _inputs(
    table: Table,
    first: Table,
    pictures: Sequence[Image],
    answers: Answers,
    cut: Cut,
    found: Discovery,
    say: Say,
    weight: str | None = None,
) -> Json:
    """Return the inputs' source: the table's images, or else its hits, or else all its measurements.

    `first` is the part of the table that the source names: the first sample, or all of it.
    """
    left_out = table.unusable | table.left_out
    used = [weight, *(answers.branches if answers.table is table else ())]
    measured = [image for image in pictures if image.branches[0] not in left_out]
    if pictures := measured or pictures:
        # Where a tree has one image on two grids, the coarse one is what the detector measures.
        by_name = {image.name: image for image in reversed(pictures)}
        chosen = images.read_together(list(by_name.values())[::-1], first, say)
        source, used = chosen.source, [*used, *chosen.layout.names]
    elif hits := binned_hits(table, has_target=True, remarks=found.remarks):
        source, used = first.source | {"hits": hits[0]}, [*used, hits[0]["value"], *hits[0]["coordinates"]]
        is_energy = answers.class_names or all(map(names.is_energy, answers.branches))
        found.further |= {"unit": "GeV"} if hits[1] and is_energy else {}
    else:
        source = first.source | table_inputs(table, answers, cut, left_out, found.remarks)
        used += source["branch"]
    by_reason = defaultdict(list)
    for name in dict.fromkeys([*table.columns, *left_out]):
        if name not in used:
            by_reason[left_out.get(name, "other branches")].append(name)
    for reason, branches in by_reason.items():
        found.remarks.append(f"Left out of the inputs, as {reason}: {listing(branches, 20)}.")
    return source


def _add_cut(cut: Cut, found: Discovery) -> None:
    if str(cut):
        found.further["cut"] = str(cut)
        found.remarks.append(
            f"The cut removes {cut.removed.sum():,} of {len(cut.removed):,} events, which lack a value."
        )
