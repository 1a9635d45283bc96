"""Describe which bits of the two ports hold which number, and write the NumPy lines on either side."""

from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.targets.numpy_writer import NumpyWriter

if TYPE_CHECKING:
    from tune_sr.export.targets.verilog.circuit import Circuit


@dataclass(frozen=True)
class BitField:
    """Some bits of a port. They hold a whole number, in two's complement if signed, that counts `step`s."""

    name: str
    start: int
    bits: int
    is_signed: bool
    step: float
    low: int
    high: int
    column: int = 0  # An input is this one of the event's cells, or of the prepared values that follow them.
    is_prepared: bool = False

    @property
    def span(self) -> str:
        return f"[{self.start + self.bits - 1}:{self.start}]"


class PortLayout:
    def __init__(self, circuit: "Circuit", summary: DataSummary) -> None:
        self._layout, self._graph = summary.inputs, circuit.graph
        self.writer, preparation, finish = NumpyWriter(), circuit.preparation, circuit.finish
        self.before = self.writer.lines(preparation) if preparation else []
        self.after = self.writer.lines(finish) if finish else []
        nodes = [*circuit.graph.inputs, *circuit.prepared_nodes]
        starts = list(accumulate((node.type.size for node in nodes), initial=0))
        inputs = [circuit.inputs[place] for place in circuit.used]
        described = [
            {
                "name": self._input_name(one.element),
                "column": starts[nodes.index(one.element.node, len(self._graph.inputs) * one.is_prepared)]
                + one.element.index,
                "is_prepared": one.is_prepared,
            }
            for one in inputs
        ]
        intervals = circuit.logic.inp_qint
        self.inputs = _fields([intervals[place] for place in circuit.used], described)
        names = _output_names(circuit, summary)
        self.outputs = _fields(circuit.logic.out_qint, [{"name": name} for name in names])

    def _input_name(self, element: Any) -> str:
        """Name an input after the cells of the branches that it comes from."""
        names, waiting = dict[str, None](), [element]
        while waiting and len(names) < 3:
            one = waiting.pop()
            waiting += reversed(one.operands)
            if one.node in self._graph.inputs:
                place = list(self._graph.inputs).index(one.node)
                names[_cell_name(self._layout.names[place], self._layout.shapes[place], one.index)] = None
        name = ", ".join(names) + ", …" * bool(waiting) or "several branches"
        return f"mask from {name}" if element.is_flag else name


def _cell_name(branch: str, shape: tuple[int, ...], index: int) -> str:
    return branch if shape in ((), (1,)) else branch + str(list(map(int, np.unravel_index(index, shape))))


def _output_names(circuit: "Circuit", summary: DataSummary) -> list[str]:
    """Name the numbers that the firmware returns. Those that `finish` goes on with are called sums."""
    names, known = [], dict(zip(circuit.graph.outputs, circuit.output_names, strict=True))
    for node in circuit.results:
        size, classes, targets = node.type.size, summary.class_names, summary.targets
        if known.get(node) == "" and classes:
            names += [f"logit of {name}" for name in classes[-size:]]
        elif known.get(node) == "" and size == targets.size:
            branches = zip(targets.names, targets.shapes, targets.sizes, strict=True)
            names += [_cell_name(name, shape, at) for name, shape, cells in branches for at in range(cells)]
        else:
            names += [f"{known.get(node) or 'sum'}[{place}]" for place in range(size)]
    return names


def _fields(intervals: list[Any], described: list[dict[str, Any]]) -> list[BitField]:
    fields, start = [], 0
    for interval, own in zip(intervals, described, strict=True):
        is_signed, integer_bits, fraction_bits = interval.kif
        bits, step = int(is_signed + integer_bits + fraction_bits), 2.0**-fraction_bits
        low, high = round(interval.min / step), round(interval.max / step)
        fields.append(
            BitField(start=start, bits=bits, is_signed=is_signed, step=step, low=low, high=high, **own)
        )
        start += bits
    return fields
