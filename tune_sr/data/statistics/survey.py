"""Measure what every task needs to know about its data."""

import numpy as np

from tune_sr.data.loading.events import FileEvents, flatten
from tune_sr.data.splitting.splits import Split, Splits
from tune_sr.data.statistics.magnitudes import magnitudes
from tune_sr.data.statistics.markers import find_markers
from tune_sr.data.statistics.scaling import TRANSFORMS, Scale, fit_scale, transformed
from tune_sr.data.statistics.sets import find_sets
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.storage.cache import Hits
from tune_sr.errors import InputError
from tune_sr.spec.data import Data

_SURVEYED_EVENTS = 5000
_SURVEYED_HITS = 2_000_000
_MOST_CLASSES = 100  # values of a target, up to which each is a kind of event with magnitudes of its own
_MOST_COLUMNS = 2000  # of an array that may be a table
_COMPARED_EVENTS = 500  # on which the spreads of its columns are compared
_DROWNED = 0.03  # of the shared spread: a network hardly learns from an input that varies less


def survey(splits: Splits, settings: Data) -> DataSummary:
    """Summarise the inputs and the targets from a sample of the training events."""
    train = splits.train
    inputs, targets = train.events.layouts
    sample, input_hits, target_hits = sample_hits(train)
    if not len(input_hits.value):
        raise InputError(f"every cell of the training inputs {inputs} is zero. Check data.inputs.")
    example = train.take(np.array([0]))[0]
    dtypes = [_name(part.dtype) for part in example] if isinstance(example, list) else []
    is_padded = settings.inputs is not None and settings.inputs.length is not None
    cells = len(sample) * inputs.image.size
    distinct, counts = _counted(input_hits.value, cells)
    scales = {transform: fit_scale(distinct, counts, transform) for transform in TRANSFORMS}
    nonzero = input_hits.value.astype(np.float64)
    logs = np.log(np.abs(nonzero))
    positive = target_hits.value[target_hits.value > 0]
    classes = _classes(target_hits, len(sample), targets.size)
    return DataSummary(
        inputs=inputs,
        targets=targets,
        events={"train": len(train), "test": len(splits.test), "validation": len(splits.validation)},
        split_digest=splits.digest,
        input_dtype=_name(flatten(example).dtype),
        branch_dtypes=dtypes if len(set(dtypes)) > 1 else [],
        tabular=1 in inputs.image.sizes or is_padded or _drowns_a_column(sample, scales["log"]),
        sets=find_sets(train.events._pair.inputs)
        if is_padded and isinstance(train.events, FileEvents)
        else [],
        fill=settings.inputs.fill if settings.inputs else 0.0,
        mean_weight=_mean_weight(splits),
        occupancy=len(nonzero) / cells,
        signed=bool(nonzero.min() < 0),
        log_mean=float(logs.mean()),
        log_std=max(float(logs.std()), 0.1),
        moments=_moments(nonzero, cells, np.exp(logs.mean())),
        scales=scales,
        magnitudes=magnitudes(input_hits, inputs, classes),
        target_magnitudes=magnitudes(target_hits, targets, classes),
        faintest=float(positive.min()) if len(positive) else 1.0,
        brightest=float(positive.max()) if len(positive) else 1.0,
    )


def sample_hits(train: Split) -> tuple[Split, Hits, Hits]:
    """Return a sample of the events, and the nonzero cells of their inputs and of their targets."""
    sample = train.sample(_SURVEYED_EVENTS)
    inputs: list[Hits] = []
    targets: list[Hits] = []
    for positions in sample.chunks():
        for found, hits in zip((inputs, targets), sample.hits(positions), strict=True):
            broken = hits.event[~np.isfinite(hits.value)]
            if len(broken):
                item = sample.indices[positions[broken[0]]]
                raise InputError(f"data.dataset: item {item} holds NaN or infinity. Mend it.")
            found.append(hits._replace(event=positions[hits.event]))
        if sum(len(hits.value) for hits in inputs) > _SURVEYED_HITS:
            break
    return sample.first(positions[-1] + 1), _joined(inputs), _joined(targets)


def _joined(parts: list[Hits]) -> Hits:
    return Hits(*map(np.concatenate, zip(*parts, strict=True)))


def _counted(nonzero: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values of all cells, the empty ones too, and how often each occurs."""
    distinct, counts = np.unique(nonzero, return_counts=True)
    if cells == len(nonzero):
        return distinct, counts
    place = np.searchsorted(distinct, 0)
    return np.insert(distinct, place, 0), np.insert(counts, place, cells - len(nonzero))


def _classes(targets: Hits, events: int, size: int) -> np.ndarray | None:
    """Return each event's target if that is one of a few values, as a label or an energy point is."""
    values = np.bincount(targets.event, targets.value, events)
    return values if size == 1 and len(np.unique(values)) <= _MOST_CLASSES else None


def _drowns_a_column(sample: Split, shared: Scale) -> bool:
    """Return whether the shared scale leaves an input nearly constant, as it does in an array of features."""
    if sample.events.layouts[0].size > _MOST_COLUMNS:
        return False
    cells = flatten(sample.take(np.arange(min(len(sample), _COMPARED_EVENTS)))[0]).double().numpy()
    for column in cells.T[: sample.events.layouts[0].image.size]:
        distinct, counts = np.unique(column, return_counts=True)
        is_measured = ~find_markers(distinct, counts) & (distinct != 0)
        measured = np.repeat(distinct, counts * is_measured)
        # The cells of an image that are rarely hit, or mostly hold one value, vary little and rightly so.
        is_rarely_measured = is_measured.sum() < 5 or 4 * len(measured) < len(column)
        if is_rarely_measured or not np.ptp(np.quantile(measured, [0.25, 0.75])):
            continue
        if transformed(measured - shared.origin, "log", shared.size).std() < _DROWNED * shared.spread:
            return True
    return False


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _mean_weight(splits: Splits) -> float | None:
    """Return the training events' mean weight, if any. For a Dataset it is taken from a sample."""
    if not any(split.is_weighted for split in splits):
        return None
    means = []
    for name, split in zip(splits._fields, splits, strict=True):
        weights = (split if split.repeatable else split.sample(_SURVEYED_EVENTS)).all_weights()
        if len(weights) and not 0 < weights.sum() < np.inf:
            raise InputError(
                f"data.weight: the weights of the {name} events sum to {weights.sum():.4g}, so no mean can "
                "be taken with them. The sum must be above zero."
            )
        means.append(float(weights.sum()) / max(len(weights), 1))
    return means[0]


def _moments(nonzero: np.ndarray, cells: int, typical: float) -> dict[str, list[float]]:
    """Return the mean and the spread of all cells, the empty ones too, after each transform."""
    moments = {}
    for name in TRANSFORMS:
        values = transformed(nonzero, name, typical)
        mean = float(values.sum() / cells)
        variance = max(np.square(values).sum() / cells - mean**2, 0)
        moments[name] = [mean, float(np.sqrt(variance)) or 1.0]
    return moments
