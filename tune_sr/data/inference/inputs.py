"""Choose the inputs, the weights and the cut that go with classes or with numbers to be predicted."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tune_sr.data.inference import images, names, samples
from tune_sr.data.inference.cuts import Cut
from tune_sr.data.inference.discovery import Discovery, Target
from tune_sr.data.inference.features import event_weight, table_inputs
from tune_sr.data.inference.hits import binned_hits, rows_of_hits
from tune_sr.data.inference.images import Image
from tune_sr.data.inference.tables import Say, Table, joined
from tune_sr.data.inference.targets import Answers
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import Source
from tune_sr.support.json_values import Json


def for_samples(classes: samples.Samples, found: Discovery, say: Say) -> None:
    """Fill in `found` for a classifier of these samples."""
    table = joined(list(classes.values()))
    if len(set(table.parts)) < len(table.parts):
        raise InputError("--sample: two classes have the same events. Give each its own files.")
    codes = np.repeat(np.arange(len(classes)), [len(own) for own in classes.values()])
    answers = Answers(table, [], codes, list(classes))
    if refusal := rows_of_hits(table, None):
        raise refusal
    cut, first = Cut(codes), next(iter(classes.values()))
    arrays = images.arrays_in(table, ())[0]
    inputs = _inputs(table, first, arrays, answers, cut, found, say)
    found.inputs = {key: value for key, value in inputs.items() if key not in first.source}
    found.target = Target({}, has_classes=True, is_stated=True)
    sources = {}
    for name, own in classes.items():
        own_cut = Cut(np.zeros(len(own), int))
        further = {"weight": event_weight(own, own_cut, found.remarks), "cut": str(own_cut)}
        sources[name] = own.source | {key: value for key, value in further.items() if value}
    found.further["samples"] = sources
    found.remarks.append(f"The classes are the samples {listing(classes)}.")
    if any("weight" in source for source in sources.values()):
        found.remarks.append(
            "Each event counts by its sample's `weight`. Multiply that by the sample's normalisation if it "
            "lacks one, or remove it to count all events alike."
        )
    _add_cut(cut, found)


def for_target(
    tables: list[Table], pictures: list[Image], answers: Answers, is_stated: bool, found: Discovery, say: Say
) -> None:
    """Fill in `found` for predicting these answers. `is_stated` says whether the user named them."""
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
    is_meant = is_stated or names.is_plain_label(answers.branches[0])
    if refusal := rows_of_hits(table, answers if is_meant else None):
        raise refusal
    if answers.class_names:
        say(f"Labels {listing(answers.branches)}: {listing(answers.class_names, 12)}")
    cut = Cut(answers.classes)
    if answers.condition:
        cut.require(answers.condition, answers.classes < 0)
    weight = event_weight(table, cut, found.remarks)
    own = [image for image in pictures if image.table is table]
    found.inputs = _inputs(table, table, own, answers, cut, found, say, weight)
    source = answers.table.source | {"branch": answers.branches}
    found.target = Target(source, bool(answers.class_names), is_stated)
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
    if pictures := measured if measured or table.features else pictures:
        # Where a tree has one image on two grids, the coarse one is what the detector measures.
        by_name = {image.name: image for image in reversed(pictures)}
        chosen = images.read_together(list(by_name.values())[::-1], first, say)
        source, used = chosen.source, [*used, *chosen.layout.names]
    elif hits := binned_hits(table, has_target=True, remarks=found.remarks):
        source = first.source | {"hits": hits[0]}
        used += Source(**source).hit_branches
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
