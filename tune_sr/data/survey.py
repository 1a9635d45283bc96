"""Measure the facts of the data."""

import hashlib

import numpy as np

from tune_sr.data.cache import block_sums
from tune_sr.data.events import Part, flatten
from tune_sr.data.facts import Facts
from tune_sr.data.layout import blocks, parents
from tune_sr.errors import InputError, listing

_SURVEYED_EVENTS = 5000
_SURVEYED_HITS = 2_000_000
MAX_CLASSES = 10_000


def survey(parts: dict[str, Part], task: str) -> Facts:
    train = parts["train"]
    inputs, targets = train.events.layouts
    sample = train.sample(_SURVEYED_EVENTS)
    found, events, faintest, brightest = [], 0, np.inf, 0.0
    for positions in sample.chunks():
        coarse, fine = sample.hits(positions)
        if not (np.isfinite(coarse.value).all() and np.isfinite(fine.value).all()):
            bad = next(
                hits.event[~np.isfinite(hits.value)][0]
                for hits in (coarse, fine)
                if not np.isfinite(hits.value).all()
            )
            raise InputError(
                f"data.dataset: item {sample.indices[positions[bad]]} holds NaN or infinity. Mend it."
            )
        found.append(coarse.value)
        events += len(positions)
        faintest = min(faintest, float(fine.value[fine.value > 0].astype(float).min(initial=np.inf)))
        brightest = max(brightest, float(fine.value.max(initial=0)))
        if sum(map(len, found)) > _SURVEYED_HITS:
            break
    lit, cells = np.concatenate(found).astype(np.float64), events * inputs.size
    if not len(lit):
        raise InputError(f"every cell of the training inputs {inputs} is zero. Check data.inputs.")
    size, logs = np.abs(lit), np.log(np.abs(lit))
    moments = {}
    for name, values in {
        "log": np.log1p(size / np.exp(logs.mean())),
        "sqrt": np.sqrt(size),
        "linear": size,
    }.items():
        mean = float(np.copysign(values, lit).sum() / cells)
        moments[name] = [mean, float(np.sqrt(max(np.square(values).sum() / cells - mean**2, 0))) or 1.0]
    return Facts(
        inputs=inputs,
        targets=targets,
        events={name: len(part) for name, part in parts.items()},
        split_digest=split_digest(parts),
        input_dtype=str(flatten(train.take(np.array([0]))[0]).dtype).removeprefix("torch."),
        occupancy=len(lit) / cells,
        signed=bool(lit.min() < 0),
        log_mean=float(logs.mean()),
        log_std=max(float(logs.std()), 0.1),
        moments=moments,
        classes=_classes(parts) if task == "classification" else [],
        mismatch=_mismatch(train) if task == "super_resolution" else None,
        faintest=faintest if brightest else 1.0,
        brightest=brightest or 1.0,
    )


def split_digest(parts: dict[str, Part]) -> str:
    chosen = [parts[name].indices.astype("<i8").tobytes() for name in ("train", "validation", "test")]
    return hashlib.sha256(b"|".join(chosen)).hexdigest()[:16]


def _classes(parts: dict[str, Part]) -> list[int]:
    """The label codes of all parts: a rare class may be missing from the training events."""
    layout = parts["train"].events.layouts[1]
    if layout.size != 1:
        raise InputError(f"the targets {layout} are not one label for each event. Give integer codes.")
    codes = np.unique(np.concatenate([p.labels(chunk) for p in parts.values() for chunk in p.chunks()]))
    if not 2 <= len(codes) <= MAX_CLASSES or (codes != np.round(codes)).any():
        raise InputError(
            f"the labels in {layout.names[0]} take the values {listing(codes, 5)}. A classifier needs 2 to "
            f"{MAX_CLASSES:,} integer codes. Check data.targets.branch."
        )
    return [int(code) for code in codes]


def _mismatch(part: Part) -> float | None:
    coarse, fine = part.events.layouts
    if blocks(coarse, fine) is None:
        return None
    parent, wrong, total = parents(coarse, fine)[0], 0.0, 0.0
    for positions in part.chunks(most=32):
        inputs, targets = part.hits(positions)
        sums = block_sums(targets, parent, len(positions), coarse.size).astype(np.float64, copy=False)
        sums[inputs.event, inputs.cell] -= inputs.value
        wrong, total = wrong + np.abs(sums).sum(), total + np.abs(targets.value).sum(dtype=np.float64)
    if not total:
        raise InputError(f"every cell of the training targets {fine} is zero. Check data.targets.")
    return float(wrong / total)
