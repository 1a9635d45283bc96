"""Bring what an earlier release stored to today's format, as it is read. No file is rewritten for it.

A run that was extended holds checkpoints of several formats, so each checkpoint names its own.
"""

import copy

from tune_sr.support.json_values import Json


def upgraded_header(header: Json) -> Json:
    version = header.get("format_version")
    if version == 1:
        header = _header_1_to_2(header)
    if version in (1, 2):
        header = _header_2_to_3(header)
    return header


def _header_1_to_2(header: Json) -> Json:
    """Format 1 pruned no recurrent weight, and its sparsities do not count them.

    Its controls had one round's epochs.
    """
    space = dict(header.get("space", {}))
    pruning, controls = space.get("pruning", {}), space.get("controls", {})
    if pruning.get("sparsity") or pruning.get("rounds"):
        space["pruning"] = pruning | {"recurrent": False}
    if controls.get("kinds"):
        space["controls"] = controls | {"epochs": "round"}
    return header | {"space": space}


def _header_2_to_3(header: Json) -> Json:
    """Format 2 recommended a round by the tolerance alone.

    It centred a window on the fine hits, took several target images for layers, and wrote an unstated unit
    as MeV.
    """
    space = copy.deepcopy(header.get("space", {}))
    data = space.get("data", {})
    for sample in (data, data.get("validation") or {}, data.get("test") or {}):
        hits = sample["targets"].get("hits") if isinstance(sample.get("targets"), dict) else None
        if hits and hits.get("centre"):
            hits["whole_cells"] = False
    if isinstance(data.get("inputs"), dict) and data["inputs"].get("coarsen"):
        data["parts"] = 1
    if data.get("unit") == "MeV":
        del data["unit"]
    pruning = space.get("pruning", {})
    if pruning.get("sparsity") or pruning.get("rounds") or space.get("quantization"):
        space["pruning"] = pruning | {"kept_gain": 0}
    return header | {"space": space}


def upgraded_checkpoint(content: Json) -> Json:
    if "format_version" not in content:
        content = _checkpoint_1_to_2(content)
    return content


def _checkpoint_1_to_2(content: Json) -> Json:
    """Format 1 had an optimiser of its own, and kept the start of a gradual ramp with the position."""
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
