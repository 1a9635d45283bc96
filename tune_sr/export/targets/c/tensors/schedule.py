"""Order the groups of columns as steps, and give memory to those that a later step reads."""

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tune_sr.export.targets.c.network import PANEL, round_up
from tune_sr.export.targets.c.tensors.columns import ColumnGroup, ColumnView, GroupKind, Rows, floats_in

MARGIN = 2 * PANEL  # A copy may load so many floats beyond its source, and discards them.
_ON_ROWS = (GroupKind.ROWWISE, GroupKind.REDUCTION)
# Columns that lie a multiple of this many floats apart would compete for the same few sets of the cache.
_CLASHING_PITCH = 256


@dataclass(eq=False)
class ProgramStep:
    """One kernel, or one loop over rows. Only such a loop has several groups."""

    groups: list[ColumnGroup]
    loops: Rows
    skips_padding: bool  # Equal rows of its inputs give equal results, so it may compute them once.

    @property
    def is_on_rows(self) -> bool:
        return self.groups[0].kind in _ON_ROWS

    @property
    def reads(self) -> list[ColumnView]:
        """The columns that it reads from other steps."""
        own = set(self.groups)
        return list({one: None for group in self.groups for one in group.reads if one.group not in own})


def steps_of(groups: Sequence[ColumnGroup]) -> list[ProgramStep]:
    """Return the steps in order. Each group joins the earliest loop over its rows that it can."""
    needs = {group: dict.fromkeys(one.group for one in group.reads) for group in groups}
    phases: dict[ColumnGroup, int] = {}
    skips: dict[ColumnGroup, bool] = {}
    steps: dict[tuple[object, ...], ProgramStep] = {}

    def differs_by_row(read: ColumnView) -> bool:
        """Return whether a column is known to vary along the rows, or has no way to tell where it does."""
        return bool(read.axes) and (
            read.group.kind is GroupKind.CONSTANT or (len(read.axes) > 1 and not skips[read.group])
        )

    def shares_loop(group: ColumnGroup, read: ColumnView) -> bool:
        is_alike = (read.group.loops, skips[read.group]) == (group.loops, skips[group])
        return group.kind in _ON_ROWS and read.group.kind is GroupKind.ROWWISE and is_alike and read.is_whole

    for group in graphlib.TopologicalSorter(needs).static_order():
        skips[group] = (
            group.kind in _ON_ROWS and bool(group.loops) and not any(map(differs_by_row, group.reads))
        )
        phases[group] = max(
            (phases[one.group] + (not shares_loop(group, one)) for one in group.reads), default=0
        )
        key = (phases[group], group.loops, skips[group]) if group.kind in _ON_ROWS else (phases[group], group)
        steps.setdefault(key, ProgramStep([], group.loops, skips[group])).groups.append(group)
    return sorted(steps.values(), key=lambda step: phases[step.groups[0]])


class ColumnMemory:
    """The place of each stored group among the floats of the workspace. Groups take turns where they can."""

    def __init__(self, steps: Sequence[ProgramStep], outputs: Iterable[ColumnView]) -> None:
        last_read = {one.group: number for number, step in enumerate(steps) for one in step.reads}
        last_read |= {one.group: len(steps) for one in outputs}
        self.starts: dict[ColumnGroup, int] = {}
        self.size = MARGIN
        taken: list[tuple[int, int, int]] = []  # Each stretch has its start, its end and its last reader.
        for number, step in enumerate(steps):
            taken = [stretch for stretch in taken if stretch[2] >= number]
            for group in (
                one for one in step.groups if one in last_read or one.kind is not GroupKind.ROWWISE
            ):
                start, size = MARGIN, round_up(len(group.members) * pitch(group), PANEL)
                for begin, end, _ in sorted(taken):
                    start = start if start + size <= begin else max(start, end)
                self.starts[group], self.size = start, max(self.size, start + size)
                taken.append((start, start + size, last_read.get(group, number)))
        self.size += MARGIN

    def address(self, column: ColumnView) -> int:
        return self.starts[column.group] + column.place * pitch(column.group) + column.offset


def pitch(group: ColumnGroup) -> int:
    """Return how many floats lie between the starts of a group's columns."""
    size = floats_in(group.rows)
    return size + PANEL * (size % _CLASHING_PITCH == 0)
