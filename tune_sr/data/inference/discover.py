"""Find the inputs and the targets in files for which there is no space yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tune_sr.data.inference import challenge, images, inputs, samples, targets
from tune_sr.data.inference.discovery import Discovery, ImageSet
from tune_sr.data.inference.hits import binned_hits, rows_of_hits
from tune_sr.data.inference.images import Image
from tune_sr.data.inference.tables import Say, Table, grouped, joined, tables_in
from tune_sr.data.inference.targets import Answers
from tune_sr.data.readers.binning import is_binning
from tune_sr.data.selection.request import Role
from tune_sr.errors import InputError, listing


@dataclass(frozen=True)
class Options:
    """The files that the user gave to `init`, and the options that describe them."""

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
    binnings = [path for path in options.paths if is_binning(path)]
    paths = [path for path in options.paths if path not in binnings]
    if binnings:
        _check_use_of_binning(binnings, paths, options)
    trees = {path: tables_in(path, options.tree, say, found.remarks) for path in paths}
    found.files = [path for path in paths if trees[path]]
    tables = grouped(table for own in trees.values() for table in own)
    if not tables:
        raise InputError(f"no events in {listing(paths, 3)}.")
    if binnings:
        table, branch = challenge.showers_in(tables, options.targets)
        flat = images.image_set(table.source | {"branch": branch})
        found.images = [challenge.with_binning_file(flat, table, binnings[0], found.remarks)]
        return found
    if len(tables) > 1 and not options.targets:  # Geant4 programs often add a tree of hits
        tables = [table for table in tables if not rows_of_hits(table, None)] or tables
    classes = {
        name: samples.stated_sample(name, [table for path in own for table in trees[path]])
        for name, own in options.samples.items()
    }
    if not (classes or options.targets) and options.has_classes is not False:
        classes = samples.guessed_samples(tables)
    if classes:
        # A weight that only one class has is no longer among the columns of the joined files.
        own_trees = {name: _regrouped(table, trees) for name, table in classes.items()}
        inputs.for_samples(own_trees, found, say)
    else:
        _from_branches(tables, options, found, say)
    found.remarks = list(dict.fromkeys(found.remarks))
    return found


def _check_use_of_binning(binnings: list[str], paths: list[str], options: Options) -> None:
    if len(binnings) > 1:
        raise InputError(f"{listing(binnings, 3)} are all binning files. Name only that of these showers.")
    if not paths:
        raise InputError(f"{binnings[0]} holds no events. Name the showers too, as in showers.hdf5.")
    if options.samples or options.role not in (None, "fine"):
        raise InputError(f"only super-resolution uses the binning in {binnings[0]}. Leave that file out.")


def _regrouped(table: Table, trees: Mapping[str, list[Table]]) -> Table:
    return joined([own for part in table.parts for own in trees[part.path] if own.name == part.tree])


def _from_branches(tables: list[Table], options: Options, found: Discovery, say: Say) -> None:
    """Fill in `found` for files whose target is a branch: an image, a label or numbers."""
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
    if not stated and may_be_images:
        challenge.refuse_without_binning(tables)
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
        inputs.for_target(tables, pictures, choices[0], bool(stated), found, say)
        return
    if not choices and len(pictures) == 1 and may_be_images:
        found.images = _image_sets(pictures, say)
        if len(found.images[0].layout.shapes[0]) > 1:
            return
    if may_be_images and not (choices or pictures) and (hits := binned_hits(main, False, found.remarks)):
        found.images = [images.image_set(main.source | {"hits": hits[0]})]
        found.further |= {"unit": "GeV"} if hits[1] else {}
        return
    raise rows_of_hits(main, None) or targets.question(
        tables, choices, _note_on_arrays(main, pictures, arrays[main][1])
    )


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
        offered = listing(dict.fromkeys(own.name for own in pictures))
        return f"--target also takes one of the images: {offered}."
    if pictures:
        return f"{pictures[0].name} is a flat list. To use it as an image, write the space with its `shape`."
    lists = [name for name in table.features if None in table.columns[name].shape]
    if points or 0 < len(lists) <= 10:
        return (
            f"{listing(points or lists, 3)}: these are lists of points, hits or particles, and not images. "
            "docs/data.md shows how hit lists become images."
        )
    return ""
