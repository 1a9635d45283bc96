"""Make classes of whole trees or files, for `data.samples`."""

import os
from collections import defaultdict
from collections.abc import Sequence

from tune_sr.data.inference.names import is_plain_label, side_of
from tune_sr.data.inference.tables import Table, are_alike, grouped, relative
from tune_sr.errors import InputError, listing

Samples = dict[str, Table]  # the events of each class


def main_table(tables: Sequence[Table]) -> Table:
    """Return the table that has the most branches to offer as inputs."""
    return max(tables, key=lambda table: (len(table.features), len(table)))


def rivals_of(main: Table, tables: Sequence[Table]) -> list[Table]:
    """Return the tables that hold the same kind of events as `main`, with `main` among them."""
    return [table for table in tables if are_alike(main, table)]


def refuse_rivals(main: Table, tables: Sequence[Table]) -> None:
    """Ask which tree to read if several would do, such as a nominal tree and its systematic variations."""
    rivals = rivals_of(main, tables)
    if len(rivals) < 2:
        return
    names = listing(table.name or relative(table.paths[0]) for table in rivals)
    if any({path for rival in rivals for path in rival.paths} == set(table.paths) for table in rivals):
        raise InputError(
            f"cannot tell which tree to read. Add --tree, with one of: {names}. "
            "If the trees are the classes, give --sample TREE=FILE for each instead."
        )
    raise InputError(
        f"{names} hold the same kind of events under different names. If each is a class, "
        "name the classes with --sample NAME=FILE. Otherwise name only files with the same tree."
    )


def stated_sample(name: str, trees: Sequence[Table]) -> Table:
    """Return the events of the class `name`, given the trees in its files."""
    tables = grouped(trees)
    if not tables:
        raise InputError(f"--sample {name}: its files hold no events.")
    side = side_of(name)
    of_that_name = [table for table in tables if table.name.rpartition("/")[2] == name]
    of_that_side = [table for table in tables if side and side_of(table.name) == side]
    tables = of_that_name or of_that_side or tables
    main = main_table(tables)
    refuse_rivals(main, tables)
    return main


def guessed_samples(tables: Sequence[Table]) -> Samples:
    """Return the classes if the trees or the files are named as signal and background, and none otherwise."""
    rivals = rivals_of(main_table(tables), tables)
    if len(rivals) > 1:
        names = [table.name.rpartition("/")[2] for table in rivals]
        sides = [
            side_of(name) or side_of(table.name) or side_of(os.path.basename(table.paths[0]))
            for name, table in zip(names, rivals, strict=True)
        ]
        if None in sides or len(set(sides)) < 2:
            return {}
        classes = sides if len(rivals) == 2 else [table.name for table in rivals]
        return dict(zip(map(str, classes), rivals, strict=True)) if len(set(classes)) == len(rivals) else {}
    table = rivals[0]
    names_on_paths = [path.split("/") for path in table.paths]
    shared = set(names_on_paths[0]).intersection(*names_on_paths)
    by_side: dict[str | None, list[str]] = defaultdict(list)
    for path, own in zip(table.paths, names_on_paths, strict=True):
        by_side[side_of("/".join(name for name in own if name not in shared))].append(path)
    if None in by_side or len(by_side) < 2 or _has_labels(table):
        return {}
    return {str(side): table.only(paths) for side, paths in by_side.items()}


def _has_labels(table: Table) -> bool:
    sample = table.sample(filter(is_plain_label, table.columns))
    return any((values != values[0]).any() for values in sample.values())
