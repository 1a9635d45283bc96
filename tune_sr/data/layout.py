"""Describe an event's flat vector of cells as branches and layers, and map coarse cells onto fine ones."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from tune_sr.errors import InputError

Shape = tuple[int, ...]

_MOST_NAMED = 12  # shapes in a message


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    kinds: tuple[str, ...] = field(default=(), compare=False)  # each branch's stored type, if known
    texts: tuple[str, ...] = field(default=(), compare=False)  # the texts behind the codes 0, 1, …
    keyed: bool = field(default=False, compare=False)  # whether the user gave the branches as a dict
    stacked: int = field(default=0, compare=False)  # how many tensors of a Dataset's item were stacked
    parts: int = 1  # consecutive images, such as charged and neutral, that sum to each cell's energy
    dtypes: tuple[str, ...] = field(default=(), compare=False)  # NumPy's name for each stored type, or ""
    conditions: int = 0  # how many of the last branches are `data.conditions`, and no part of the image
    planes: tuple[tuple[int, int], ...] = ()  # the layers of a single flat branch, which differ in shape
    # The fine columns that a cell of each coarse layer covers. It is set only if a last column covers fewer.
    spans: tuple[int, ...] = ()

    @property
    def image(self) -> "Layout":
        """Return the layout without its conditions."""
        if not self.conditions:
            return self
        last = -self.conditions
        return replace(self, names=self.names[:last], shapes=self.shapes[:last], conditions=0)

    @property
    def of_conditions(self) -> "Layout":
        """Return the layout of the conditions alone."""
        first = len(self.names) - self.conditions
        return Layout(self.names[first:], self.shapes[first:])

    def with_conditions(self, conditions: "Layout") -> "Layout":
        """Return this image followed by these branches, each as a flat list of numbers."""
        names, shapes = self.names + conditions.names, self.shapes + tuple((n,) for n in conditions.sizes)
        return replace(
            self, names=names, shapes=shapes, kinds=(), dtypes=(), conditions=len(conditions.names)
        )

    @property
    def is_table(self) -> bool:
        """Return whether each branch is one number."""
        return set(self.sizes) == {1}

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def layers(self) -> list[tuple[int, int]]:
        """Return the numbers of rows and columns of each layer, part after part.

        A branch's last two axes are a layer, and its other axes count layers.
        """
        if self.planes:
            return list(self.planes)
        padded = [(1, 1, *shape) for shape in self.image.shapes]
        return [(shape[-2], shape[-1]) for shape in padded for _ in range(math.prod(shape[:-2]))]

    @property
    def layer_starts(self) -> list[int]:
        """Return where each layer starts in the flat vector, and where the last one ends."""
        return [0, *np.cumsum([rows * columns for rows, columns in self.layers]).tolist()]

    def of_each_cell(self, by_layer: Any) -> np.ndarray:
        """Repeat each layer's value for all of its cells."""
        return np.repeat(by_layer, np.diff(self.layer_starts))

    @property
    def total(self) -> "Layout":
        """Return the layout of the image that is the sum of the parts."""
        if self.parts == 1:
            return self
        layers = self.layers
        return Layout(("total",), tuple(layers[: len(layers) // self.parts]))

    def summed(self, flat: Any) -> Any:
        """Add up the parts of (events, cells), which gives the cells of `total`."""
        return flat if self.parts == 1 else flat.reshape(len(flat), self.parts, -1).sum(1)

    def divides_into(self, parts: int) -> bool:
        """Return whether the layers make this many consecutive images on one grid."""
        layers = self.layers
        return layers[: len(layers) // parts] * parts == layers

    def shaped(self, flat: Any) -> Any:
        """Reshape (events, cells) for a model: to one array, or to a list if the branches' shapes differ."""
        if len(set(self.shapes)) > 1:
            return self.branches(flat)
        stack = (len(self.shapes),) if len(self.shapes) > 1 else ()
        return flat.reshape(flat.shape[0], *stack, *self.shapes[0])

    def branches(self, flat: Any) -> list[Any]:
        starts = np.cumsum([0, *self.sizes]).tolist()
        spans = zip(starts, starts[1:], self.shapes, strict=False)
        return [flat[:, start:stop].reshape(flat.shape[0], *shape) for start, stop, shape in spans]

    def images(self, flat: Any) -> list[Any]:
        """Split (events, cells) into one array of (events, rows, columns) for each layer."""
        return Layout((), tuple(self.layers)).branches(flat)

    def __str__(self) -> str:
        if self.conditions:
            return f"{self.image} with the conditions {', '.join(self.of_conditions.names)}"
        shapes = ["×".join(map(str, shape)) or "one number" for shape in self.planes or self.shapes]
        if len(shapes) > _MOST_NAMED and not self.is_table:
            shapes = [*shapes[:2], f"… {shapes[-1]}"]
        names = self.names[0] if len(self.names) == 1 else f"{self.names[0]} … {self.names[-1]}"
        if len(self.names) > 1 and self.is_table:
            return f"{names} ({len(self.names)} numbers)"
        parts = f", as {self.parts} parts of each cell's energy" if self.parts > 1 else ""
        return f"{names} ({', '.join(shapes)}{parts})"

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Layout":
        return TypeAdapter(cls).validate_python(values)


def blocks(coarse: Layout, fine: Layout) -> list[tuple[int, int, int]] | None:
    """Return the fine layers, rows and columns that one cell of each coarse layer covers, or None.

    None means that the grids do not nest. A coarse image without parts covers this block in every fine part.
    Where the coarse layout has `spans`, the block of its last column ends at the edge of the fine layer.
    """
    if coarse.parts not in (1, fine.parts):
        return None
    fine_layers = fine.total.layers * coarse.parts
    depth, rest = divmod(len(fine_layers), len(coarse.layers))
    if rest or not depth:
        return None
    found = []
    for n, (rows, columns) in enumerate(coarse.layers):
        covered = set(fine_layers[n * depth : (n + 1) * depth])
        fine_rows, fine_columns = covered.pop()
        across = coarse.spans[n] if coarse.spans else fine_columns // columns
        is_covered = -(-fine_columns // across) == columns if coarse.spans else fine_columns % columns == 0
        if covered or fine_rows % rows or not is_covered:
            return None
        found.append((depth, fine_rows // rows, across))
    return found


def fine_widths(coarse: Layout, fine: Layout) -> list[int]:
    """Return the number of columns in the fine layers that each coarse layer covers."""
    layers = fine.layers
    return [layers[number][1] for number in covered_layers(coarse, fine)[:, 0]]


def parts_per_cell(coarse: Layout, fine: Layout) -> int:
    """Return the number of fine parts among which a coarse cell's energy is divided."""
    return fine.parts // coarse.parts


def covered_layers(coarse: Layout, fine: Layout) -> np.ndarray:
    """Return, in a row for each coarse layer, the numbers of the fine layers that it covers."""
    count = len(coarse.layers)
    numbers = np.arange(len(fine.layers)).reshape(parts_per_cell(coarse, fine), count, -1)
    return numbers.swapaxes(0, 1).reshape(count, -1)


def parents(coarse: Layout, fine: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return each fine cell's coarse cell, and its place among the fine cells of that one."""
    cells, places, parts = [], [], parts_per_cell(coarse, fine)
    sizes = blocks(coarse, fine)
    assert sizes is not None
    for start, (rows, columns), (depth, down, across), width in zip(
        coarse.layer_starts, coarse.layers, sizes, fine_widths(coarse, fine), strict=False
    ):
        layer, row, column = np.indices((depth, rows * down, width)).reshape(3, -1)
        cells.append(start + row // down * columns + column // across)
        layer = layer + depth * np.arange(parts)[:, None]
        places.append((layer * down + row % down) * across + column % across)
    return np.tile(np.concatenate(cells), parts), np.hstack(places).ravel()


def coarsened(fine: Layout, block: list[Any], *, on_cylinder: bool = False) -> Layout:
    """Return the layout left by summing the parts and blocks: one block for all, or one for each layer.

    On a cylinder the outermost block takes the rings that are left, and a layer of one row keeps that row.
    """
    name, layers = fine.total.names[0], fine.total.layers
    per_layer = isinstance(block[0], list)
    if per_layer and len(block) != len(layers):
        raise InputError(f"data.inputs.coarsen has {len(block)} blocks, but {fine} has {len(layers)} layers.")
    of_layers = block if per_layer else [block] * len(layers)
    most_axes = 2 if per_layer else 3
    if any(len(one) > most_axes for one in of_layers):
        raise InputError(
            "data.inputs.coarsen: write [layers, rows, columns], or [rows, columns] for each layer."
        )
    sizes = [[1, 1, *one][-3:] for one in of_layers]
    if on_cylinder:
        sizes = [
            [deep, down if rows > 1 else 1, min(across, columns)]
            for (deep, down, across), (rows, columns) in zip(sizes, layers, strict=True)
        ]
    if fine.parts == 1 and all(size == [1, 1, 1] for size in sizes):
        raise InputError(
            "data.inputs.coarsen: blocks of one cell leave the inputs equal to the targets. Use larger ones."
        )
    depth = sizes[0][0]
    with_sizes = list(zip(layers, sizes, strict=True))[::depth]
    shapes = [(rows // down, -(-columns // across)) for (rows, columns), (_, down, across) in with_sizes]
    if len(set(shapes)) > 1:
        coarse = Layout(tuple(f"{name}_L{n + 1}" for n in range(len(shapes))), tuple(shapes))
    else:
        flat = len(fine.shapes) == fine.parts and len(fine.shapes[0]) < 3 and len(layers) == 1
        shape = shapes[0][-len(fine.shapes[0]) :] if flat else (len(shapes), *shapes[0])
        coarse = Layout((f"{name}_coarse",), (shape,))
    if on_cylinder and any(columns % across for (_, columns), (_, _, across) in with_sizes):
        coarse = replace(coarse, spans=tuple(across for _, (_, _, across) in with_sizes))
    if not min(map(min, shapes)) or blocks(coarse, fine) != [tuple(size) for size in sizes[::depth]]:
        advice = "Use whole divisors" + " of the layers and of the angular bins" * on_cylinder
        raise InputError(f"data.inputs.coarsen: blocks of {block} do not divide {fine}. {advice}.")
    return coarse
