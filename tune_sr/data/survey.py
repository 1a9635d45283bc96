"""Measure what every task needs to know about its data."""

import numpy as np

from tune_sr.data.events import flatten
from tune_sr.data.splits import Splits
from tune_sr.data.summary import DataSummary
from tune_sr.errors import InputError
from tune_sr.spec.data import Data

_SURVEYED_EVENTS = 5000
_SURVEYED_HITS = 2_000_000


def survey(splits: Splits, settings: Data) -> DataSummary:
    train = splits.train
    inputs, targets = train.events.layouts
    sample = train.sample(_SURVEYED_EVENTS)
    found, events, faintest, brightest = [], 0, np.inf, 0.0
    for positions in sample.chunks():
        input_hits, target_hits = sample.hits(positions)
        for hits in (input_hits, target_hits):
            broken = hits.event[~np.isfinite(hits.value)]
            if len(broken):
                item = sample.indices[positions[broken[0]]]
                raise InputError(f"data.dataset: item {item} holds NaN or infinity. Mend it.")
        found.append(input_hits.value)
        events += len(positions)
        positive = target_hits.value[target_hits.value > 0].astype(float)
        faintest = min(faintest, float(positive.min(initial=np.inf)))
        brightest = max(brightest, float(positive.max(initial=0)))
        if sum(map(len, found)) > _SURVEYED_HITS:
            break
    lit, cells = np.concatenate(found).astype(np.float64), events * inputs.size
    if not len(lit):
        raise InputError(f"every cell of the training inputs {inputs} is zero. Check data.inputs.")
    example = train.take(np.array([0]))[0]
    dtypes = [_name(part.dtype) for part in example] if isinstance(example, list) else []
    is_padded = settings.inputs is not None and settings.inputs.length is not None
    logs = np.log(np.abs(lit))
    return DataSummary(
        inputs=inputs,
        targets=targets,
        events={"train": len(train), "test": len(splits.test), "validation": len(splits.validation)},
        split_digest=splits.digest,
        input_dtype=_name(flatten(example).dtype),
        branch_dtypes=dtypes if len(set(dtypes)) > 1 else [],
        tabular=1 in inputs.sizes or is_padded,
        mean_weight=_mean_weight(splits),
        occupancy=len(lit) / cells,
        signed=bool(lit.min() < 0),
        log_mean=float(logs.mean()),
        log_std=max(float(logs.std()), 0.1),
        moments=_moments(lit, cells, np.exp(logs.mean())),
        faintest=faintest if brightest else 1.0,
        brightest=brightest or 1.0,
    )


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _mean_weight(splits: Splits) -> float | None:
    """Of the training events. A Dataset's is taken from a sample."""
    if not any(split.is_weighted for split in splits):
        return None
    means = []
    for name, split in zip(splits._fields, splits, strict=True):
        weights = (split if split.repeatable else split.sample(_SURVEYED_EVENTS)).all_weights()
        if len(weights) and not 0 < weights.sum() < np.inf:
            raise InputError(
                f"data.weight: the weights of the {name} events sum to {weights.sum():.4g}, "
                "so no mean can be "
                "taken with them. The sum must be above zero."
            )
        means.append(float(weights.sum()) / max(len(weights), 1))
    return means[0]


def _moments(lit: np.ndarray, cells: int, typical: float) -> dict[str, list[float]]:
    """The mean and the spread of all cells, the empty ones too, after each transform."""
    size = np.abs(lit)
    transformed = {"log": np.log1p(size / typical), "sqrt": np.sqrt(size), "linear": size}
    moments = {}
    for name, values in transformed.items():
        mean = float(np.copysign(values, lit).sum() / cells)
        variance = max(np.square(values).sum() / cells - mean**2, 0)
        moments[name] = [mean, float(np.sqrt(variance)) or 1.0]
    return moments
