"""Convert what a run of an earlier format stored into today's format, as it is read. No file is rewritten.

This is the only module that knows the earlier formats. A run that was extended holds results and checkpoints
of several formats, so each of those is recognised by its own content.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.data.layout import Layout, blocks
from tune_sr.errors import InputError
from tune_sr.spec.base import is_code
from tune_sr.spec.data import sample_key
from tune_sr.spec.distributions import map_options
from tune_sr.spec.document import dotted
from tune_sr.store.records import Header
from tune_sr.support.json_values import Json, strings_in

if TYPE_CHECKING:
    from tune_sr.data.selection.pairs import Pair
    from tune_sr.data.selection.request import Roles
    from tune_sr.data.splitting.identities import Identities

_SPLITS = ("train", "validation", "test")
# Formats 1 and 2 had no default for these keys, so a value there came from the user.
_WITHOUT_DEFAULT = ("cut", "weight", "branch", "exclude", "metric", "initial_weights", "validation", "test")


def upgraded_header(header: Json) -> Json:
    return _header_to_3(copy.deepcopy(header)) if header["format_version"] < 3 else header


def _header_to_3(header: Json) -> Json:
    """Spell out what formats 1 and 2 did implicitly, so that the run's data and tables stay as they were."""
    space, summary = header["space"], header["facts"]
    pruning, data = space.get("pruning", {}), space["data"]
    pruning.pop("recurrent", None)
    space.get("controls", {}).pop("epochs", None)
    header["written"] = _written_by_the_user(space)
    space["search"] = space.get("search", {}) | {"stack": 1}
    if pruning.get("sparsity") or pruning.get("rounds") or space.get("quantization"):
        space["pruning"] = pruning | {"kept_gain": 0}  # rounds were recommended by the tolerance alone
    if any(map(is_code, strings_in(space["model"]))):  # a model's own training methods were ignored
        space["training"] = map_options(space["training"], (), lambda own, _: own | {"step": False})
    for sample in (data, data.get("validation") or {}, data.get("test") or {}):
        hits = (sample.get("targets") or {}).get("hits")
        if hits and hits.get("centre"):
            hits["whole_cells"] = False  # windows were centred on the fine hits
        if _wildcards_match(sample.get("inputs") or {}, summary["inputs"]["names"]):
            sample["inputs"]["branch"] = summary["inputs"]["names"]  # wildcards took event numbers too
    if (data.get("inputs") or {}).get("coarsen"):
        data["parts"] = 1  # several target images were always layers
    if data.get("unit") == "MeV":
        del data["unit"]  # it was written where the space stated none
    # Flips mirrored both axes, and a layer counted as copied if the inputs had the same grid.
    layouts = (Layout.from_json(summary[side]) for side in ("inputs", "targets"))
    copied = [layer for layer, block in enumerate(blocks(*layouts) or []) if math.prod(block) == 1]
    summary["fitted"] = {"mirrors": [3], "copied": copied} | summary.get("fitted", {})
    summary["fitted"]["torch_dropout"] = []  # the mlp drew its masks in another way
    return header


def _written_by_the_user(section: Json) -> Json:
    """Return the values of a recorded space that cannot have been defaults."""
    written = {}
    for key, value in section.items():
        if isinstance(value, dict):
            if (inner := _written_by_the_user(value)) or key in _WITHOUT_DEFAULT:
                written[key] = inner
        elif is_code(value) or (key in _WITHOUT_DEFAULT and isinstance(value, str | list)):
            written[key] = value
    return written


def _wildcards_match(source: Json, names: list[str]) -> bool:
    """Return whether a source has wildcards, and they match all of these branches."""

    def matches(name: str, key: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in source.get(key) or [])

    return not set(names) <= set(source.get("branch") or names) and all(
        matches(name, "branch") and not matches(name, "exclude") for name in names
    )


def upgraded_result(result: Json, round_: int, read_header: Callable[[], Header | None]) -> Json:
    """Add the goal, which format 1 lacked, and the trained epochs, which formats 1 and 2 lacked."""
    if not result.get("goal") and (header := read_header()):  # the rounds followed the space's list
        sparsity = header.space.sparsity_of(round_)
        goal = {"parent": round_ - 1 if round_ else None, "share": 1 - sparsity, "sparsity": sparsity}
        result = result | {"goal": goal}
    return {"trained_epochs": result["config"]["training"]["epochs"]} | result


def redrawn_split(header: Header, location: str) -> dict[str, np.ndarray]:
    """Return each split's entry numbers for a run of format 1, which stored only their digest.

    That format had no cuts and no groups, so the split was one permutation of the entries.
    """
    counts, own_files = header.summary.events, header.space.data.by_split()
    drawn = [name for name in reversed(_SPLITS) if name not in own_files]
    order = np.random.default_rng(header.space.seed).permutation(sum(counts[name] for name in drawn))
    parts = dict(zip(drawn, np.split(order, np.cumsum([counts[name] for name in drawn])), strict=False))
    found = {name: np.sort(parts.get(name, np.arange(counts[name]))) for name in _SPLITS}
    digest = hashlib.sha256(b"|".join(part.astype("<i8").tobytes() for part in found.values())).hexdigest()
    if not digest.startswith(header.summary.split_digest):
        raise InputError(
            f"{location} lacks split.npz, and this NumPy draws another split. Use the run's version."
        )
    return found


def rehashed_events(
    header: Header, roles: "Roles", entries: Mapping[str, np.ndarray], new: "Pair"
) -> tuple[dict[str, "Identities"], dict[str, np.ndarray]]:
    """Return what `identities.from_arrays` would, for a run of format 1 or 2, which stored no hashes.

    The events are read from the run's own files, or from `new` if that holds the same data.
    """
    from tune_sr.data.selection.pairs import open_pairs  # the file readers are slow to import
    from tune_sr.data.splitting.identities import UNUSED, identities_of

    data, candidates, sets, uses = header.space.data, [new], {}, {}
    with suppress(InputError, OSError):
        candidates += open_pairs(data, roles, header.space.seed).values()
    for name in data.by_split():
        wanted = [header.digests.get(f"{dotted(sample_key(name))}.{side}") for side in ("inputs", "targets")]
        for pair in (one for one in candidates if [one.inputs.digest, one.targets.digest] == wanted):
            kept = np.arange(len(pair.inputs)) if pair.kept is None else np.flatnonzero(pair.kept.column)
            own = identities_of(pair, data, roles)
            sets[name] = replace(own, rows=None, kept=own.examples())
            uses[name] = np.full(len(kept), UNUSED)
            for number, split in enumerate(entries):
                if name == (split if split in data.by_split() else "main"):
                    uses[name][np.isin(kept, entries[split])] = number
    return sets, uses


def upgraded_checkpoint(content: Json) -> Json:
    return content if "format_version" in content else _checkpoint_to_2(content)


def _checkpoint_to_2(content: Json) -> Json:
    """Convert format 1's own optimiser state, and move the start of a gradual ramp out of the position."""
    old = content["optimizer"]
    if "second" in old:
        moments = zip(old["steps"], old["first"], old["second"], strict=True)
        optimizer = [
            {"step": step, "exp_avg": first, "exp_avg_sq": second} for step, first, second in moments
        ]
    else:
        optimizer = [{"momentum_buffer": first} for first in old["first"]]
    position = dict(content["position"])
    compression = {"gradual_pruning": {"start": position.pop("ramp_from")}}
    return content | {
        "format_version": 2,
        "optimizer": optimizer,
        "position": position,
        "compression": compression,
    }
