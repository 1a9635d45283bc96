"""Trees of values in which any leaf may be a distribution.

A *point* maps the names of distributions to what was drawn from them: a number, or the index of an option.
Points are what the sampler sees; `resolve` turns one into plain values.
"""

import difflib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tune_sr.spec.document import Key, Mistake, dotted
from tune_sr.support.json_values import Json

KINDS = ("choice", "grid", "uniform", "loguniform", "int")
Point = dict[str, int | float]


@dataclass(frozen=True)
class Choice:
    key: Key
    options: tuple[Any, ...]
    grid: bool

    @property
    def name(self) -> str:
        return dotted(self.key)

    def option_key(self, index: int) -> Key:
        return (*self.key, "grid" if self.grid else "choice", index)


@dataclass(frozen=True)
class Range:
    key: Key
    low: float
    high: float
    log: bool = False
    step: int | None = None  # set for whole numbers

    @property
    def name(self) -> str:
        return dotted(self.key)

    def at(self, fraction: float) -> float:
        """Return the value that lies this fraction of the way along the range."""
        if self.log:
            return self.nearest(self.low * (self.high / self.low) ** fraction)
        return self.nearest(self.low + fraction * (self.high - self.low))

    def nearest(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        return int(self.low + round((value - self.low) / self.step) * self.step) if self.step else value


Distribution = Choice | Range


def is_distribution(value: Any) -> bool:
    return isinstance(value, dict) and any(kind in value for kind in KINDS)


def parse(value: Any, key: Key) -> Any:
    """Return the tree with a `Choice` or a `Range` in place of each mapping that describes one."""
    if isinstance(value, list):
        return [parse(item, (*key, n)) for n, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not is_distribution(value):
        _refuse_misspelt(value, key)
        return {name: parse(item, (*key, name)) for name, item in value.items()}
    kind = next(kind for kind in KINDS if kind in value)
    allowed = (kind, "step") if kind == "int" else (kind,)
    extras = [name for name in value if name not in allowed]
    if extras:
        exception = " other than 'step'" if kind == "int" else ""
        raise Mistake((*key, extras[0]), f"'{kind}' takes no key beside it{exception}. Remove it.")
    if kind not in ("choice", "grid"):
        return _parse_range(kind, value, key)
    if not isinstance(value[kind], list) or not value[kind]:
        raise Mistake(key, f"'{kind}' needs a list of one or more options.")
    return Choice(key, tuple(parse(value[kind], (*key, kind))), grid=kind == "grid")


def _refuse_misspelt(value: Json, key: Key) -> None:
    names = [name for name in value if name != "step"]
    if len(key) > 1 and len(names) == 1 and isinstance(value[names[0]], list):
        near = difflib.get_close_matches(names[0].lower(), KINDS, n=1, cutoff=0.8)
        if near:
            raise Mistake((*key, names[0]), f"unknown distribution. Did you mean '{near[0]}'?")


def _parse_range(kind: str, value: Json, key: Key) -> Range:
    bounds = value[kind]
    try:
        if not isinstance(bounds, list) or any(isinstance(bound, bool) for bound in bounds):
            raise ValueError
        low, high = map(float, bounds)
    except (TypeError, ValueError, OverflowError):
        raise Mistake(key, f"'{kind}' needs two numbers, [low, high], not {bounds!r}.") from None
    if not math.isfinite(high - low):
        raise Mistake(key, f"the bounds of '{kind}' must be finite.")
    if low > high:
        raise Mistake(key, f"the bounds are reversed. Write [{high:g}, {low:g}].")
    if kind == "loguniform" and low <= 0:
        raise Mistake(key, "a loguniform range must stay above zero. Raise its low end, or use 'uniform'.")
    if kind != "int":
        return Range(key, low, high, log=kind == "loguniform")
    step = value.get("step", 1)
    if not (low.is_integer() and high.is_integer()):
        raise Mistake(key, "'int' needs whole numbers. Use 'uniform' for fractions.")
    if type(step) is not int or step < 1:
        raise Mistake((*key, "step"), "must be a whole number, 1 or more.")
    if (high - low) % step:
        reached = int(high - (high - low) % step)
        raise Mistake(
            key, f"steps of {step} from {low:g} miss the high end. Use {reached} or {reached + step}."
        )
    return Range(key, int(low), int(high), step=step)


def resolve(tree: Any, draw: Callable[[Distribution], Any]) -> Any:
    """Replace each distribution by `draw`'s value. Those inside options that were not drawn are skipped."""
    if isinstance(tree, Choice):
        return resolve(tree.options[draw(tree)], draw)
    if isinstance(tree, Range):
        return draw(tree)
    if isinstance(tree, dict):
        return {name: resolve(item, draw) for name, item in tree.items()}
    if isinstance(tree, list):
        return [resolve(item, draw) for item in tree]
    return tree


def values_at(tree: Any, point: Point) -> Any:
    """Return the values at a point. Distributions that it omits take their first option or their middle."""
    return resolve(tree, lambda d: point.get(d.name, 0 if isinstance(d, Choice) else d.at(0.5)))


def _children(tree: Any) -> list[Any]:
    if isinstance(tree, Choice):
        return list(tree.options)
    if isinstance(tree, dict):
        return list(tree.values())
    return tree if isinstance(tree, list) else []


def walk(tree: Any) -> Iterator[Distribution]:
    if isinstance(tree, Distribution):
        yield tree
    for child in _children(tree):
        yield from walk(child)


def extremes(tree: Any) -> Iterator[Point]:
    """Yield points that together reach every option, and both ends and the inside of every range."""
    if isinstance(tree, Range):
        yield from ({tree.name: tree.at(fraction)} for fraction in (0, 1, 1 / math.e))
    for index, child in enumerate(_children(tree)):
        here: Point = {tree.name: index} if isinstance(tree, Choice) else {}
        if here:
            yield here
        yield from (here | point for point in extremes(child))


def written_key(tree: Any, point: Point, root: Key, inside: Key) -> Key:
    """Return the key in the file of the value that `values_at(tree, point)` has at the key `inside`."""
    key = root
    for part in (*inside, None):
        while isinstance(tree, Choice):
            index = int(point.get(tree.name, 0))
            key, tree = tree.option_key(index), tree.options[index]
        if part is None:
            break
        key = (*key, part)
        if isinstance(tree, dict):
            tree = tree.get(part)
        else:
            tree = tree[part] if isinstance(tree, list) and isinstance(part, int) else None
    return key


def grid_size(tree: Any, everything: bool) -> int:
    """Count the grid's points. With `everything`, choices and whole-number ranges are grids too."""
    if isinstance(tree, Range):
        return int(tree.high - tree.low) // tree.step + 1 if everything and tree.step else 1
    sizes = [grid_size(child, everything) for child in _children(tree)]
    return sum(sizes) if isinstance(tree, Choice) and (tree.grid or everything) else math.prod(sizes)


def grid_point(tree: Any, index: int, everything: bool) -> Point:
    """Return grid point number `index`, which must be below `grid_size`."""
    if isinstance(tree, Range):
        return {tree.name: tree.low + index * tree.step} if everything and tree.step else {}
    if isinstance(tree, Choice) and (tree.grid or everything):
        for number, option in enumerate(tree.options):
            if index < (size := grid_size(option, everything)):
                return {tree.name: number} | grid_point(option, index, everything)
            index -= size
    point: Point = {}
    for child in reversed(_children(tree)):
        index, own = divmod(index, grid_size(child, everything))
        point |= grid_point(child, own, everything)
    return point


def point_near(tree: Any, values: Any) -> Point:
    """Return the point closest to these values. It omits the distributions that have no matching option."""
    if isinstance(tree, Range):
        return {tree.name: tree.nearest(values)} if isinstance(values, int | float) else {}
    if isinstance(tree, Choice):
        for index, option in enumerate(tree.options):
            inner = point_near(option, values)
            if values_at(option, inner) == values:
                return {tree.name: index} | inner
        return {}
    pairs: list[tuple[Any, Any]] = []
    if isinstance(tree, dict) and isinstance(values, dict):
        pairs = [(item, values[name]) for name, item in tree.items() if name in values]
    elif isinstance(tree, list) and isinstance(values, list):
        pairs = list(zip(tree, values, strict=False))
    return {name: drawn for item, value in pairs for name, drawn in point_near(item, value).items()}


def map_options(section: Any, key: Key, change: Callable[[Any, Key], Any]) -> Any:
    """Apply `change` to an unparsed value, or to each of its options if it is a choice or a grid."""
    for kind in ("choice", "grid"):
        if isinstance(section, dict) and isinstance(section.get(kind), list):
            options = enumerate(section[kind])
            return section | {kind: [map_options(item, (*key, kind, n), change) for n, item in options]}
    return change(section, key)
