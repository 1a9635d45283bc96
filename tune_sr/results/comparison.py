"""Find how several runs differ, and whether their numbers can be compared."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import EFFICIENCY
from tune_sr.spec.space import training_draws
from tune_sr.spec.training import loss_definition
from tune_sr.support.archives import unpacked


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
    }
    differing_ones = [what for what, values in checks.items() if any(one != values[0] for one in values)]
    share_tests = differing_ones and all(_share_test_events(runs[0], other) for other in runs[1:])
    consequence = (
        "only their test scores are comparable" if share_tests else "their numbers are not comparable"
    )
    found = [f"Warning: {what} differ between these runs, so {consequence}." for what in differing_ones]
    if any(_metric_identity(stored) != _metric_identity(runs[0]) for stored in runs):
        found.append("Warning: the metrics differ between these runs, so their numbers are not comparable.")
    return found


def can_be_paired(one: StoredRun, other: StoredRun) -> bool:
    """Return whether two runs have measured the same metric on the same resamples of the same test events."""
    return _metric_identity(one) == _metric_identity(other) and _share_test_events(one, other)


def _metric_identity(stored: StoredRun) -> tuple[object, ...]:
    """Return all that defines the metric, such as a point on the ROC curve, a loss or the user's code."""
    metric, settings = stored.metric, stored.settings
    identity: tuple[object, ...] = (
        settings.task,
        metric.name,
        metric.mode,
        _code_identity(stored, metric.code),
    )
    if stored.task.roles.two_grids:
        identity += (settings.data.periodic, settings.data.parts)
    if metric.name == "loss":
        loss = loss_definition(next(training_draws(settings)))
        own = name_shorthand(loss["loss"])["name"]
        return (*identity, loss, _code_identity(stored, own), repr(stored.summary.fitted))
    search = settings.search
    points = {"rejection": search.rejection, EFFICIENCY: (search.rate, search.rejection.signal)}
    return (*identity, points.get(metric.name))


def _code_identity(stored: StoredRun, name: str | None) -> object:
    bundle = stored.header.code.get(name or "")
    return bundle and (bundle.fingerprint or sorted(bundle.files.values()) or name)


def _share_test_events(one: StoredRun, other: StoredRun) -> bool:
    """Return whether two runs have the same test events, truth and weights, and resample them alike.

    Their training events may differ, and so may the inputs that they take from the same files.
    """
    if not one.summary.events["test"]:
        return False
    first, second = (unpacked(content) if (content := run.run.split()) else {} for run in (one, other))
    if not all("test_groups" in record for record in (first, second)):  # as in a run of an earlier release
        splits = [
            (_data_identity(run), run.summary.split_digest, run.summary.grouped, run.settings.data.group)
            for run in (one, other)
        ]
        return splits[0] == splits[1]
    if not all(np.array_equal(first[name], second[name]) for name in ("test", "test_groups")):
        return False
    digests = [_test_digests(run) for run in (one, other)]
    differences = set(differing(digests))
    return not differences or (differences <= {"inputs", "conditions"} and _choose_other_inputs(one, other))


def _test_digests(stored: StoredRun) -> dict[str, str]:
    """Return the digests of the files or the Dataset that the test events come from."""
    prefix = "data.test." if stored.settings.data.test else "data."
    own = {
        key.removeprefix(prefix): one for key, one in stored.header.digests.items() if key.startswith(prefix)
    }
    return {key: digest for key, digest in own.items() if not key.startswith("validation.")}


def _choose_other_inputs(one: StoredRun, other: StoredRun) -> bool:
    """Return whether two runs read the same test files, and differ in what they take from them."""
    flats = [flatten(run.settings.data.model_dump(mode="json")) for run in (one, other)]
    prefix, keys = "test." if one.settings.data.test else "", differing(flats)
    own = [key for key in keys if key.startswith(prefix) and not key.startswith("validation.")]
    chooses = any(key.startswith(("inputs.", "conditions", "test.inputs.")) for key in keys)
    return chooses and not any(key.endswith((".files", ".tree")) for key in own)


def _data_identity(stored: StoredRun) -> dict[str, object]:
    header = stored.header
    identity: dict[str, object] = {
        key: value for key, value in header.digests.items() if key.startswith("data")
    }
    for name, sample in stored.settings.data.by_split().items():
        if sample.dataset:
            identity[name] = (sample.dataset, header.code[sample.dataset.name].files)
    return identity
