"""Refuse new files whose inputs or targets are far from the training's in scale, as GeV is from MeV."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.magnitudes import Magnitude, by_branch, magnitudes, markers_of, peaks_of
from tune_sr.data.statistics.survey import sample_hits
from tune_sr.data.storage.cache import Hits
from tune_sr.errors import InputError, listing
from tune_sr.predict.new_inputs import input_chunks
from tune_sr.results.stored import StoredRun
from tune_sr.support.archives import unpacked

_KEPT_OF_A_CHUNK = 10_000  # events

Magnitudes = dict[str, Magnitude]  # by branch


def refuse_other_scales(stored: StoredRun, files: Iterable[str], tree: str | None = None) -> None:
    """Raise InputError, naming the file and the branch, if an input is in another unit than the run's.

    A file whose first chunk is like the training events passes. Otherwise all of it decides, since it may
    be sorted.
    """
    training, data = _training_magnitudes(stored), stored.settings.data
    is_selection = bool(data.cut) or any(sample.cut for sample in (data.samples or {}).values())
    for path in files:
        peaks: dict[str, list[np.ndarray]] = defaultdict(list)
        for number, chunk_peaks in enumerate(_peaks(stored, path, tree, training)):
            for name, own in chunk_peaks.items():
                peaks[name].append(own)
            if number == 0 and not _far(_pooled(peaks), training, is_selection):
                break
        else:
            _refuse(path, _far(_pooled(peaks), training, is_selection), training)


def refuse_other_target_scales(stored: StoredRun, events: Split) -> None:
    """Raise InputError if the targets of these events, which pass the run's cut, are in another unit."""
    training = stored.summary.target_magnitudes
    if not training or stored.task.roles.targets == "labels" or not len(events):
        return
    found = magnitudes(sample_hits(events)[2], stored.summary.targets)
    _refuse("the targets", _far(found, training, is_selection=False), training)


def _refuse(place: str, far: Magnitudes, training: Magnitudes) -> None:
    """Raise InputError if `far` has a branch. An array that is far as a whole stands for its columns."""
    if names := [name for name in far if not (name.endswith("]") and name.rpartition("[")[0] in far)]:
        name, *others = names
        also = f" So it is with {listing(others, 10)}." if others else ""
        raise InputError(
            f"{place}: the values of {name} are typically {far[name].median:.3g}, and were "
            f"{training[name].median:.3g} in training.{also} If the unit differs, as GeV does from MeV, "
            "convert the file. To go on with it as it is, add --any-scale."
        )


def _training_magnitudes(stored: StoredRun) -> Magnitudes:
    """Return the summary's magnitudes, or else measure the few validation events that the run kept."""
    if stored.summary.magnitudes is not None:
        return stored.summary.magnitudes
    kept = [unpacked(pictures) for one in stored.chain() if (pictures := one.experiment.pictures())]
    cells = max((arrays.get("bench", arrays["inputs"]) for arrays in kept), key=len, default=None)
    return {} if cells is None else magnitudes(Hits.of(cells), stored.summary.inputs)


def _peaks(
    stored: StoredRun, path: str, tree: str | None, training: Magnitudes
) -> Iterator[dict[str, np.ndarray]]:
    """Yield for each chunk the events' largest values in each branch, thinned evenly."""
    layout = stored.summary.inputs
    for chunk in input_chunks(stored, path, tree):
        found = {}
        hits = Hits.of(chunk.read()[0])
        for name, events, values in by_branch(hits, layout):
            if name in training:
                peaks = peaks_of(events, values, [*training[name].markers, *markers_of(values)])[1]
                if len(peaks):
                    found[name] = np.sort(peaks)[:: -math.ceil(len(peaks) / _KEPT_OF_A_CHUNK)].copy()
        yield found


def _pooled(peaks: dict[str, list[np.ndarray]]) -> Magnitudes:
    return {name: Magnitude.of(np.concatenate(parts)) for name, parts in peaks.items()}


def _far(found: Magnitudes, training: Magnitudes, is_selection: bool) -> Magnitudes:
    return {
        name: own
        for name, own in found.items()
        if name in training and own.is_far_from(training[name], is_selection=is_selection)
    }
