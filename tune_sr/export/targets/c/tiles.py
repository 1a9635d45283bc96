"""Write out a sparse network of a few thousand weights, in code that is as short as it can be.

Such code outgrows the processor's instruction caches, so its length decides its speed. A tile of units keeps
its sums in registers, and loads each of its sources once. The weights are read through a pointer that moves
along, so that each offset fits in one byte. A layer's activations are a loop.
"""

from dataclasses import replace

import numpy as np

from tune_sr.export.targets.c.literals import ConstantTables
from tune_sr.export.targets.c.network import PlacedNetwork, StatementWriter, applied
from tune_sr.export.targets.c.stages import Stage

MOST_IN_TILES = 5000  # weights. With more, the dense kernel is about as quick, and builds much sooner.
_TILE = 12  # units. AVX2 has 16 registers.
_REACH = 32  # An offset of one byte reaches so many floats to each side.
# The compiler cannot see through these, so it keeps the pointer, and holds no slot in a register too long.
_HIDE_POINTER, _END_TILE = '__asm__("" : "+r"(w));', '__asm__("" ::: "memory");'


def in_tiles(network: PlacedNetwork, tables: ConstantTables) -> list[str]:
    """Return the network's statements for vectors, as `StatementWriter.for_lanes` does."""
    lines = []
    for stage in network.stages:
        if stage.is_layer and not (stage.grid or stage.softmax):
            lines += _layer(stage, tables)
        else:
            lines += StatementWriter(replace(network, stages=(stage,)), tables).for_lanes(written_out=True)
    return lines


def _layer(stage: Stage, tables: ConstantTables) -> list[str]:
    lines: list[str] = []
    numbers: list[float] = []

    def read(number: float) -> str:
        if numbers and not len(numbers) % (2 * _REACH):
            lines.append(f"  w += {2 * _REACH}; {_HIDE_POINTER}")
        numbers.append(number)
        return f"nn_all(w[{(len(numbers) - 1) % (2 * _REACH) - _REACH}])"

    for rows in np.array_split(np.arange(len(stage.units)), -(-len(stage.units) // _TILE)):
        for row in rows:
            lines.append(f"  nn_floats s{row} = {read(stage.bias[row])};")
        terms = np.flatnonzero(np.isin(stage.rows, rows))
        for n in terms[np.argsort(stage.sources[terms], kind="stable")]:
            total = f"s{stage.rows[n]}"
            lines.append(f"  {total} = nn_fma({read(stage.weights[n])}, x[{stage.sources[n]}], {total});")
        lines += [f"  x[{stage.units[row]}] = s{row};" for row in rows]
        lines.append(f"  {_END_TILE}")
    if stage.functions:
        loop = f"for (size_t n = {stage.units[0]}; n <= {stage.units[-1]}; n++)"
        lines.append(f"  {loop} x[n] = {applied(stage.functions, 'x[n]')};")
    table = tables.floats(np.pad(numbers, (0, _REACH)))  # The pointer must stay within it.
    return [f"{{ const float *w = {table} + {_REACH}; {_HIDE_POINTER}", *lines, "}"]
