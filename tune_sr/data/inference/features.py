"""Choose a table's inputs by their values, and the lengths to which its lists are padded."""

import glob
import math
from collections import defaultdict

import numpy as np

from tune_sr.data.inference import names
from tune_sr.data.inference.cuts import Cut, quoted
from tune_sr.data.inference.profiles import Profile, profiles_of, sampled_events
from tune_sr.data.inference.tables import UNREADABLE, Table
from tune_sr.data.inference.targets import Answers, class_flags
from tune_sr.data.readers.base import Column
from tune_sr.errors import InputError, listing
from tune_sr.support.json_values import Json

_MOST_ITEMS = 4096  # of a list
_USUAL_LENGTHS = 0.99  # a list is padded to at most twice the length that holds this share of every class
_SMALL_LOSS, _LARGEST_LOSS = 0.01, 0.5  # of each class, to the cut
_ENOUGH_EVENTS = 20  # to tell a pattern from chance

_MISSING = "holding NaN or infinity"


def table_inputs(
    table: Table, answers: Answers, cut: Cut, left_out: dict[str, str], remarks: list[str]
) -> Json:
    """Return the `branch` and `length` of the inputs. This adds to `cut`, `left_out` and `remarks`."""
    left_out |= dict.fromkeys(class_flags(table), names.TRUTH)
    targets = answers.branches if table is answers.table else []
    candidates = [name for name in table.columns if name not in left_out and name not in targets]
    profiles = profiles_of(table, candidates, answers.classes)
    is_sampled = sampled_events(answers.classes)
    for name, profile in profiles.items():
        if reason := _unfit(table.columns[name], profile) or _giveaway(
            name, table, profile, answers, is_sampled
        ):
            left_out[name] = reason
    usable = {name: profile for name, profile in profiles.items() if name not in left_out}
    left_out |= dict.fromkeys(_cut_missing_values(table, usable, cut), _MISSING)
    chosen = [name for name in usable if name not in left_out]
    if not chosen:
        if error := next((profile.error for profile in profiles.values() if profile.error), None):
            raise error
        reasons = listing((f"{name} ({reason})" for name, reason in left_out.items()), 20)
        raise InputError(f"no branch is left as an input: {reasons}. Write the space by hand.")
    lengths = {name: _length(profiles[name]) for name in chosen if table.columns[name].shape[:1] == (None,)}
    if not lengths:
        return {"branch": chosen}
    cut_off = [name for name, length in lengths.items() if length < _longest(profiles[name])]
    loss = f" Under 1% of any class's events lose the last items of {listing(cut_off, 5)}." if cut_off else ""
    remarks.append(f"Lists are padded with zeros to their `length`.{loss}")
    return {"branch": chosen, "length": _by_collection(lengths)}


def _unfit(column: Column, profile: Profile) -> str | None:
    """Return why the branch would be refused or would be of no use, if so."""
    if profile.error:
        return UNREADABLE
    if () in profile.item_shapes or len(profile.item_shapes) > 1:
        return "lists of uneven lists"
    if profile.low > profile.high:
        return "empty or NaN in every event"
    if profile.low == profile.high and len({length for _, length in profile.lengths}) < 2:
        return "the same in every event"
    are_codes = profile.lengths and profile.is_whole and max(-profile.low, profile.high) > 2**24
    if profile.is_too_precise or profile.exceeds_float32 or (are_codes and column.kind == "integer"):
        return "too precise or too large for float32"
    if profile.lengths and _length(profile) > _MOST_ITEMS:
        return f"lists of over {_MOST_ITEMS:,} items (docs/data.md shows how to bin hit lists)"
    return None


def _giveaway(
    name: str, table: Table, profile: Profile, answers: Answers, is_sampled: np.ndarray
) -> str | None:
    """Return how a scalar would tell the network the answer, or an event's place in the file, if so."""
    events = profile.events
    if not profile.sampled or events < _ENOUGH_EVENTS:
        return None
    spans_events = profile.high - profile.low + 1 == events
    is_permutation = spans_events and 2 * profile.total == (profile.low + profile.high) * events
    if profile.is_whole and (is_permutation or profile.rises > 0.9 * events):
        return "row numbers"
    values = np.concatenate(profile.sampled)
    is_finite = np.isfinite(values)
    if is_finite.sum() < _ENOUGH_EVENTS or not np.ptp(values[is_finite]):
        return None
    if answers.numbers is not None:
        targets = answers.numbers[is_sampled][is_finite]
        return "copies of the target" if _is_copy(values[is_finite], targets) else None
    classes = answers.classes[is_sampled][is_finite]
    if names.is_count(name, table.columns) or not _reveals(values[is_finite], classes, not answers.branches):
        return None
    return "giving the class away"


def _is_copy(values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether the values are one of the targets, in whatever unit."""
    with np.errstate(all="ignore"):
        for target in targets.T:
            slope = np.sign(np.corrcoef(values, target)[0, 1]) * values.std() / target.std()
            gaps = values - values.mean() - slope * (target - target.mean())
            # The median keeps a shared marker such as -999 from making two branches look alike.
            if np.median(np.abs(gaps)) <= 1e-5 * np.median(np.abs(values - np.median(values))):
                return bool(np.abs(gaps).max() <= 1e-4 * np.abs(values).max())
    return False


def _reveals(values: np.ndarray, classes: np.ndarray, are_samples: bool) -> bool:
    """Return whether the branch is a label in disguise, as a sample's number or its cross section is."""
    distinct, codes = np.unique(values, return_inverse=True)
    pairs = np.unique(classes * len(distinct) + codes)
    class_of_pair, code_of_pair = np.divmod(pairs, len(distinct))
    if 10 * len(distinct) <= len(values) and len(pairs) in (len(distinct), len(set(class_of_pair))):
        return len(set(class_of_pair)) > 1
    # A branch that is filled for one sample alone has a default in the others, which no filled event has.
    is_constant = np.bincount(class_of_pair)[class_of_pair] == 1
    is_own = np.bincount(code_of_pair)[code_of_pair] == np.bincount(code_of_pair, is_constant)[code_of_pair]
    return are_samples and bool((is_own & (np.bincount(classes)[class_of_pair] >= _ENOUGH_EVENTS)).any())


def _cut_missing_values(table: Table, profiles: dict[str, Profile], cut: Cut) -> list[str]:
    """Cut the events in which a scalar is missing, if they are few. Return the branches still affected.

    Where most branches have missing values, it is the events that are at fault, and more of them may go.
    """
    missing = {name: own.missing for name, own in profiles.items() if own.missing is not None}
    share = _LARGEST_LOSS if 2 * len(missing) > len(profiles) else _SMALL_LOSS
    unmended = []
    for name in sorted(missing, key=lambda name: np.count_nonzero(missing[name])):
        if table.columns[name].is_scalar and "`" not in name and cut.allows(missing[name], share):
            cut.require(f"isfinite({quoted(name)})", missing[name])
        else:
            unmended.append(name)
    return unmended


def _longest(profile: Profile) -> int:
    return max(length for _, length in profile.lengths)


def _length(profile: Profile) -> int:
    """Return the longest list's length, unless that is far above what is usual in every class."""
    by_class: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for (own, length), events in sorted(profile.lengths.items()):
        by_class[own].append((length, events))
    usual = 8
    for lengths, events in (np.transpose(counts) for counts in by_class.values()):
        enough = math.ceil(_USUAL_LENGTHS * events.sum())
        usual = max(usual, int(lengths[np.searchsorted(np.cumsum(events), enough)]))
    return min(_longest(profile), 2 * usual)


def _by_collection(lengths: dict[str, int]) -> dict[str, int]:
    """Give one length for each collection, such as Jet_*, where its lists agree."""
    short = {}
    for name, length in lengths.items():
        prefix = "".join(name.partition("." if "." in name else "_")[:2])
        family = [other for other in lengths if other.startswith(prefix)]
        agree = len(family) > 1 and all(lengths[other] == length for other in family)
        short[f"{glob.escape(prefix)}*" if agree else name] = length
    return short


def event_weight(table: Table, cut: Cut, remarks: list[str]) -> str | None:
    """Return the branch with the events' weights, if there is one, and cut the events that lack theirs."""
    weight = names.main_weight(table.columns, table.left_out)
    if weight is None or "`" in weight:
        return None
    profile = profiles_of(table, [weight])[weight]
    is_single = all(length == 1 for _, length in profile.lengths)
    if profile.cancels:
        remarks.append(
            f"All events count alike. {weight} is not used as their weight, since its negative values cancel "
            "the positive ones, and no mean can be taken with such weights."
        )
        return None
    if profile.error or profile.total <= 0 or profile.exceeds_float32 or not is_single:
        return None
    if profile.missing is not None:
        cut.require(f"isfinite({quoted(weight)})", profile.missing)
    return weight
