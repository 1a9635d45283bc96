"""Read class labels as one integer for each event, whether they are numbers, texts or one-hot flags."""

import numpy as np

from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.readers.base import Ragged

UNCLEAR = np.iinfo(np.int32).min  # stands for a missing label in a lenient request


def read_labels(entries: EntryRange, branches: tuple[str, ...]) -> np.ndarray:
    """Return each event's label. A one-hot row gives its index, and a text its index in the request."""
    rows = np.concatenate([_rows(entries, branch) for branch in branches], axis=1)
    advice = f"Check {entries.request.key}.branch, or remove such events with data.cut."
    if rows.dtype.kind == "U":
        labels, wrong = text_codes(rows[:, 0], entries.request.texts), rows[:, 0] == ""
        problem = "is an empty label"
    elif rows.shape[1] > 1:
        labels, wrong = rows.argmax(1), ((rows == 1).sum(1) != 1) | ((rows != 0).sum(1) != 1)
        problem = "does not flag exactly one class with 1"
    else:
        with np.errstate(invalid="ignore"):
            labels = rows[:, 0].astype(np.int64)
        wrong, problem = labels != rows[:, 0], "is not a whole number"
    if wrong.any() and not entries.request.lenient:
        found = rows[wrong][0].tolist()
        shown = repr(found[0] if len(found) == 1 else found)
        raise entries.refusal(", ".join(branches), wrong.argmax(), f"{shown:.80} {problem}. {advice}")
    return np.where(wrong, UNCLEAR, labels)[:, None]


def text_codes(values: np.ndarray, texts: tuple[str, ...]) -> np.ndarray:
    """Return each value's index in `texts`, which must be sorted and hold all the values."""
    return np.searchsorted(np.array(texts, str), values)


def _rows(entries: EntryRange, branch: str) -> np.ndarray:
    data = entries.read(branch)
    if not isinstance(data, Ragged):
        return data.reshape(len(entries), -1)
    uneven = data.lengths[0] != max(1, data.lengths[0][0])
    if uneven.any():
        problem = f"is not one label for each event. Check {entries.request.key}.branch."
        raise entries.refusal(branch, uneven.argmax(), problem)
    return data.values.reshape(len(entries), -1)
