"""Write the steps that call a kernel of templates/tensors.h."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tune_sr.export.targets.c.literals import ConstantTables, doubles
from tune_sr.export.targets.c.network import PANEL, long_sum_arguments, round_up
from tune_sr.export.targets.c.tensors.columns import ColumnGroup, ColumnView, CopiedPart, GroupKind, floats_in
from tune_sr.export.targets.c.tensors.schedule import ColumnMemory, pitch

_MOST_LOADS = 5  # If a vector of a copy takes more loads than this, copying float by float is quicker.
_SPARSE_GROUP, _DENSE_GROUP = 2, 4  # A convolution computes so many units side by side.
_DENSE_ABOVE = 0.45  # Above this share of nonzero weights, it pays to load each input once for four units.


def addresses_of(parts: Sequence[CopiedPart], size: int, memory: ColumnMemory) -> np.ndarray:
    """Return the address of each float that these parts fill, or −1 for one that they leave out."""
    addresses = np.full(size, -1)
    for source, targets, sources in parts:
        addresses[targets] = memory.address(source._replace(offset=0)) + sources
    return addresses


def _targets(group: ColumnGroup, memory: ColumnMemory) -> list[int]:
    return [memory.address(ColumnView(group, place, ())) for place in range(len(group.members))]


def _inputs(group: ColumnGroup, memory: ColumnMemory, _: ConstantTables) -> Iterator[str]:
    size, room = group.rows[0] if group.rows else 1, floats_in(group.rows)
    for target, number in zip(_targets(group, memory), group.members, strict=True):
        yield f"nn_read_input(work + {target}, inputs[{number}] + event * {size}, {size}, {room});"


def _constants(group: ColumnGroup, memory: ColumnMemory, tables: ConstantTables) -> Iterator[str]:
    values = np.pad(group.members, [(0, 0), (0, pitch(group) - floats_in(group.rows))])
    yield f"memcpy(work + {memory.starts[group]}, {tables.floats(values)}, sizeof(float) * {values.size});"


def _loads(sources: np.ndarray, step: int) -> np.ndarray | None:
    """Return the vector loads that make each 16 floats of a copy, as their starts and their lanes' flags."""
    blocks, lanes = sources.reshape(-1, PANEL), np.arange(PANEL)
    starts, is_left = blocks - step * lanes, blocks >= 0
    loads: list[list[np.ndarray]] = []
    while is_left.any() and len(loads) < _MOST_LOADS:
        first = np.take_along_axis(starts, is_left.argmax(1)[:, None], 1)
        is_loaded = is_left & (starts == first)
        loads.append([first[:, 0] * is_loaded.any(1), is_loaded @ (1 << lanes)])
        is_left &= ~is_loaded
    return None if is_left.any() else np.array(loads, int).reshape(-1, 2, len(blocks)).transpose(2, 0, 1)


def _as_table(group: ColumnGroup, sources: np.ndarray, firsts: list[int]) -> tuple[int, ...]:
    """If the columns are fields of a table's rows, return its first and last address, width and rows."""
    rows, width = group.rows[-1], int(sources[1])
    is_strided = np.array_equal(sources[sources >= 0], width * np.arange(rows)) and sources[rows - 1] > 0
    if len(group.rows) > 1 or not is_strided or np.ptp(firsts) >= width:
        return ()
    return min(firsts), max(firsts) + width * (rows - 1), width, rows


def _copies(group: ColumnGroup, memory: ColumnMemory, tables: ConstantTables) -> Iterator[str]:
    """Yield one call for all columns that are copied in the same pattern."""
    size, pairs = floats_in(group.rows), defaultdict(list)
    for target, parts in zip(_targets(group, memory), group.members, strict=True):
        addresses = addresses_of(parts, size, memory)
        first = addresses[addresses >= 0].min(initial=memory.size) if (addresses >= 0).any() else target
        pairs[np.where(addresses < 0, -1, addresses - first).tobytes()].append((target, first))
    for pattern, own in pairs.items():
        sources, common = (
            np.frombuffer(pattern, int),
            f"work, {tables.indices(np.array(own))}, {len(own)}, {size}",
        )
        ways = [
            (loads.shape[1] * step, step, loads)
            for step in (1, 2)
            if (loads := _loads(sources, step)) is not None
        ]
        if ways:
            _, step, loads = min(ways, key=lambda way: way[:2])
            yield f"nn_copy_vectors({common}, {tables.offsets(loads)}, {loads.shape[1]}, {step});"
        elif table := _as_table(group, sources, [first for _, first in own]):
            yield f"nn_copy_fields({common}, {', '.join(map(str, table))});"
        else:
            yield f"nn_copy_floats({common}, {tables.offsets(sources)});"


def _convolution(group: ColumnGroup, memory: ColumnMemory, tables: ConstantTables) -> Iterator[str]:
    node, size, targets = group.node, floats_in(group.rows), np.array(_targets(group, memory))
    taps, units = node["taps"], np.array([unit for unit, _ in group.members])
    sources = [np.array(list(map(memory.address, reads)), int) for _, reads in group.members]
    weights = [taps.weights[taps.of_unit(unit)] for unit in units]
    lengths, bias = np.array(list(map(len, sources))), taps.bias[units]
    if node["grid"]:
        rows = np.arange(len(units)).repeat(lengths)
        packed = long_sum_arguments(rows, np.concatenate(sources), np.concatenate(weights), bias, tables)
        columns = f"work + {targets[0]} + row, {pitch(group)}, work + row, 1"
        yield f"for (size_t row = 0; row < {size}; row += NN_LANES)"
        yield f"    nn_long_sums({columns}, {packed}, {', '.join(doubles(node['grid']))});"
        return
    is_dense = lengths.sum() > _DENSE_ABOVE * round_up(len(units), _DENSE_GROUP) * len(
        np.unique(np.concatenate(sources))
    )
    together = _DENSE_GROUP if is_dense else _SPARSE_GROUP
    order = np.pad(np.argsort(-lengths, kind="stable"), (0, -len(units) % together), "edge")
    numbers: list[np.ndarray] = []
    places: list[np.ndarray] = []
    for chosen in order.reshape(-1, together):
        if is_dense:
            read = np.unique(np.concatenate([sources[n] for n in chosen]))[:, None]
        else:  # A shorter unit gets zero weights, which read what the longest one reads.
            read = np.tile(sources[chosen[0]][:, None], together)
        factors = np.zeros((len(read), together))
        for column, n in enumerate(chosen):
            at = np.searchsorted(read[:, 0], sources[n]) if is_dense else np.arange(lengths[n])
            factors[at, column], read[at, 0 if is_dense else column] = weights[n], sources[n]
        numbers += [bias[chosen], factors.ravel()]
        places += [np.array([len(read)]), read.ravel(), targets[chosen]]
    packed = f"{tables.floats(np.concatenate(numbers))}, {tables.indices(np.concatenate(places))}"
    kernel = "nn_dense_convolution" if is_dense else "nn_sparse_convolution"
    yield f"{kernel}(work, {size}, {len(order) // together}, {packed}, {int(node['relu'])});"


def _lookups(group: ColumnGroup, memory: ColumnMemory, tables: ConstantTables) -> Iterator[str]:
    common = f"{floats_in(group.rows)}, {group.node['table'].shape[-1]}, {int(group.node['wraps'])}"
    for target, (*columns, starts) in zip(_targets(group, memory), group.members, strict=True):
        table, positions = map(memory.address, columns)
        places = f"work + {target}, work + {table}, work + {positions}"
        yield f"nn_look_up({places}, {tables.offsets(starts)}, {common});"


def _ranking(group: ColumnGroup, memory: ColumnMemory, _: ConstantTables) -> Iterator[str]:
    length, count = group.node["self"].shape[-1], group.node["k"]
    lists = group.node.type.size // count
    sizes = f"{lists}, {round_up(length, PANEL)}, {length}, {count}, {floats_in(group.rows)}"
    for target, source in zip(_targets(group, memory), group.members, strict=True):
        yield f"nn_rank(work + {target}, work + {memory.address(source)}, {sizes});"


KERNELS: dict[GroupKind, Callable[[ColumnGroup, ColumnMemory, ConstantTables], Iterator[str]]] = {
    GroupKind.INPUT: _inputs,
    GroupKind.CONSTANT: _constants,
    GroupKind.COPY: _copies,
    GroupKind.CONVOLUTION: _convolution,
    GroupKind.LOOKUP: _lookups,
    GroupKind.RANKING: _ranking,
}
