"""Find how several runs differ, and whether their numbers can be compared."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from tune_sr.results.stored import StoredRun
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import EFFICIENCY


def names(runs: Sequence[StoredRun]) -> list[str]:
    """Return the runs' folder names, or their whole locations if two names are equal."""
    locations = [stored.run.location for stored in runs]
    short = [PurePosixPath(location).name for location in locations]
    return short if len(set(short)) == len(short) else locations


def differences(runs: Sequence[StoredRun]) -> list[str]:
    """Return a line for each setting in which the runs differ."""
    flats = [flatten(stored.settings.model_dump(mode="json"), names=False) for stored in runs]
    lines = []
    for key in differing(flats):
        values = [f"{flat.get(key)} in {name}" for name, flat in zip(names(runs), flats, strict=True)]
        lines.append(f"{key}: {'; '.join(values)}")
    return lines


def incomparable(runs: Sequence[StoredRun]) -> list[str]:
    """Return a warning for each reason why the runs' numbers cannot be compared."""
    checks: dict[str, Sequence[object]] = {
        "the data": [_data_identity(stored) for stored in runs],
        "the splits into training, validation and test events": [one.summary.split_digest for one in runs],
        "the metrics": [_metric_identity(stored) for stored in runs],
    }
    return [
        f"Warning: {what} differ between these runs, so their numbers are not comparable."
        for what, values in checks.items()
        if any(value != values[0] for value in values)
    ]


def _metric_identity(stored: StoredRun) -> tuple[str, object]:
    """Return what defines the metric. For a point on the ROC curve, that includes where it lies."""
    name, search = stored.metric.name, stored.settings.search
    return name, {"rejection": search.rejection, EFFICIENCY: (search.rate, search.rejection.signal)}.get(name)


def _data_identity(stored: StoredRun) -> dict[str, object]:
    header = stored.header
    identity: dict[str, object] = {
        key: value for key, value in header.digests.items() if key.startswith("data")
    }
    for name, sample in stored.settings.data.by_split().items():
        if sample.dataset:
            identity[name] = (sample.dataset, header.code[sample.dataset.name].files)
    return identity
