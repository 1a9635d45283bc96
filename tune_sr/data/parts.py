"""Tell from their names whether several target images are parts of each cell's energy, or further layers."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from tune_sr.data.layout import Layout, coarsened
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import Data

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PART = re.compile(
    r"ch|chg|charged|nu|neu|neutrals?|signal|sig|background|bkg|pileup|pu|noise|hard|soft"
    r"|photons?|gammas?|electrons?|muons?|hadrons?|pions?|protons?|neutrons?"
)
_LAYER = re.compile(
    r"l|layers?|planes?|depth|sampling|first|second|third|last|front|middle|mid|back|rear|inner|outer"
    r"|ps|presampler|preshower|strips?|[eh]cal|emb|emec|hec|fcal|tile|barrel|endcap"
)


def part_names(fine: Layout) -> list[str]:
    """Return a name for each part, after its branches or else `part1` and so on. One image has no parts."""
    if fine.parts == 1:
        return []
    each, rest = divmod(len(fine.names), fine.parts)
    firsts = [] if rest else fine.names[::each]
    names = [re.sub(r"\W+", "_", re.sub(r"_L\d+$", "", name)) for name in firsts]
    are_clear = len(set(names)) == fine.parts and not any(
        re.fullmatch(r"L\d+|resolved", one) for one in names
    )
    return names if are_clear else [f"part{n + 1}" for n in range(fine.parts)]


def possible_parts(fine: Layout) -> list[int]:
    """Return the numbers of parts, above 1, that these branches could make.

    Numbered branches of one layer each, such as NAME_L1 and NAME_L2, are always layers.
    """
    shapes, count = fine.shapes, len(fine.shapes)
    if count == 1:
        return [shapes[0][0]] if len(shapes[0]) > 3 and shapes[0][0] > 1 else []
    if len({re.sub(r"\d+$", "", name) for name in fine.names}) == 1 and len(fine.layers) == count:
        return []
    return [parts for parts in range(2, count + 1) if shapes[: count // parts] * parts == shapes]


def named_parts(fine: Layout, stated: int | None) -> int | None:
    """Return the number of parts that `data.parts` or the names give: 1 for layers, and None if unclear."""
    if stated:
        if not fine.divides_into(stated):
            raise InputError(
                f"data.parts: the targets {fine} are not {stated} images on one grid. "
                "List the branches of one image after those of another, or remove data.parts."
            )
        return stated
    words = [{word.lower() for word in _WORD.findall(name)} for name in fine.names]
    labels = [tuple(sorted(filter(_PART.fullmatch, own))) for own in words]
    labelled = list(zip(fine.shapes, labels, strict=True))
    images = {label: tuple(shape for shape, own in labelled if own == label) for label in labels}
    if len(images) > 1 and len(set(images.values())) == 1:
        if len(list(groupby(labels))) > len(images):
            raise InputError(
                f"data.targets.branch: {listing(fine.names, 4)} mix the layers of {len(images)} images. "
                "List all layers of one image before the next, or set data.parts: 1 if they are one image."
            )
        return len(images)
    telling = set.union(*words) - set.intersection(*words)
    is_numbered = len({re.sub(r"\d+", "", name) for name in fine.names}) == 1
    if not possible_parts(fine) or any(map(_LAYER.fullmatch, words[0] if is_numbered else telling)):
        return 1
    return None


def stated_parts(fine: Layout, data: Data) -> int | None:
    """Return `data.parts`. Collections of hits are layers, unless that key or their names say otherwise."""
    if data.parts or not (data.targets and data.targets.collections[1:]):
        return data.parts
    return named_parts(fine, None) or 1


def with_parts_to_coarsen(fine: Layout, block: list[Any], data: Data) -> Layout:
    """Return the targets' layout with its parts, where the inputs are made by summing it in these blocks."""
    parts = named_parts(fine, stated_parts(fine, data))
    if parts is None:
        counts = (1, *possible_parts(fine))
        fitting = [one for one in counts if _can_coarsen(replace(fine, parts=one), block, data)]
        if len(fitting) > 1:
            raise unclear_parts(fine)
        parts = max(fitting, default=1)
    return replace(fine, parts=parts)


def _can_coarsen(fine: Layout, block: list[Any], data: Data) -> bool:
    with suppress(InputError):
        coarsened(fine, block, on_cylinder=data.cylinder is not None)
        return True
    return False


def unclear_parts(fine: Layout) -> InputError:
    return InputError(
        f"data.targets: cannot tell whether {fine} are the layers of one image, or parts of each cell's "
        "energy, such as charged and neutral. Set data.parts: 1 for layers, or to the number of parts."
    )
