"""Hold a launch's decoded data, and derive its digests, its groups and the record of its split."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.data.selection.cutflow import cutflow
from tune_sr.data.selection.pairs import Pair
from tune_sr.data.selection.request import Roles, key_of_set
from tune_sr.data.splitting.groups import LEFT_OUT, Grouping, grouped, without_overlap
from tune_sr.data.splitting.identities import UNUSED, Identities, as_arrays, identities_of
from tune_sr.data.storage.cache import Cached, cached_column
from tune_sr.errors import InputError
from tune_sr.spec.data import Data

if TYPE_CHECKING:
    from tune_sr.data.splitting.scans import Scan
    from tune_sr.data.splitting.splits import Split, Splits


@dataclass(frozen=True)
class OpenData:
    """The decoded events, under the keys of `Data.by_split`. Only the launching process has this object."""

    settings: Data
    roles: Roles
    pairs: dict[str, Pair]
    scans: dict[str, "Scan"] = field(default_factory=dict)

    def digests(self) -> dict[str, str]:
        """Return a digest of the content of each source, by its key in the space."""
        found = {f"{key_of_set(name)}.dataset.items": one.digest for name, one in self.scans.items()}
        for name, pair in self.pairs.items():
            sides = {"inputs": pair.inputs, "targets": pair.targets, "weight": pair.weights}
            sides |= {"conditions": pair.conditions, "extras": pair.extras}
            found |= {
                f"{key_of_set(name)}.{key}": one.digest for key, one in sides.items() if one is not None
            }
        return found

    @property
    def trees(self) -> dict[str, str]:
        return self.pairs["main"].trees if "main" in self.pairs else {"inputs": "", "targets": ""}

    def refuse_random_datasets(self) -> None:
        """Refuse a Dataset that differs each time it is made, and held-out items that differ at each read."""
        settings = self.settings
        for name in (name for name, scan in self.scans.items() if not scan.is_reproducible):
            raise InputError(
                f"{key_of_set(name)}.dataset: holds other items, or the same in another order, each "
                "time it is made. So every worker would have a split of its own. Seed its random generator."
            )
        for name in (name for name, scan in self.scans.items() if scan.is_augmented):
            if name != "main":
                raise InputError(
                    f"data.{name}: its items change each time they are read, so its scores would be random. "
                    "data.validation and data.test need Datasets that do not augment."
                )
            if not settings.validation or (not settings.test and settings.split.test):
                raise InputError(
                    "data.dataset: its items change each time they are read, as with augmentation, so it "
                    "cannot also give the validation and test events. Give data.validation and data.test a "
                    "dataset each, with other events and without augmentation."
                )

    @cached_property
    def identities(self) -> dict[str, Identities]:
        return {
            name: self.scans[name].identities
            if name in self.scans
            else identities_of(self.pairs[name], self.settings, self.roles)
            for name in self.settings.by_split()
        }

    @cached_property
    def _grouping(self) -> Grouping:
        return grouped(self.identities)

    @cached_property
    def groups(self) -> Cached | None:
        """Cache every entry's group for the workers, set after set. Return None if no two share one."""
        groups = np.concatenate(list(without_overlap(self.identities, self._grouping).values()))
        if np.array_equal(groups, np.arange(len(groups))):
            return None
        return cached_column(f"groups {hashlib.sha256(groups.tobytes()).hexdigest()}", [], lambda: [groups])

    def split_record(self, splits: "Splits") -> dict[str, np.ndarray]:
        """Return the arrays that a run stores: each split's flag for every entry, and their hashes."""
        found, uses = {}, {name: np.full(len(one.hashes), UNUSED) for name, one in self.identities.items()}
        for number, (name, own, split) in enumerate(_with_their_sets(splits)):
            pair = self.pairs.get(own)
            kept = np.ones(len(split.events), bool) if pair is None or pair.kept is None else pair.kept.column
            found[name] = np.zeros(len(kept), bool)
            found[name][np.flatnonzero(kept)[split.indices]] = True
            uses[own][split.indices] = number
        groups = splits.test.groups  # they decide the bootstrap's resamples, which two runs may then share
        found["test_groups"] = np.unique([] if groups is None else groups, return_inverse=True)[1]
        return found | as_arrays(self.identities, uses)

    def cutflow(self, splits: "Splits") -> list[str]:
        """Return lines that tell the user how many entries were cut, grouped or left out."""
        lines, groups = cutflow(self.pairs), self._grouping.groups
        if splits.train.groups is None:  # there are none, or the run drew its split without them
            train, *held_out = (groups[own][split.indices] for _, own, split in _with_their_sets(splits))
            if shared := int(np.isin(np.concatenate(held_out), train).sum()):
                lines.append(
                    f"Warning: this run keeps the split of an earlier release, in which {shared:,} held-out "
                    "entries are of events that are trained on. For sound scores, search with another --out."
                )
            return lines
        if (numbers := self.identities["main"].numbers) and (events := numbers.events) < len(numbers.values):
            lines.append(
                f"Groups:  {len(numbers.values):,} entries are of {events:,} events, by {numbers.name}. "
                "Those of one event lie in one split"
            )
        if copies := self._grouping.copies:
            lines.append(f"Copies:  {copies:,} entries repeat an earlier one, and lie in no other split")
        for name, own, split in _with_their_sets(splits):
            left_out = np.sum(split.events._groups == LEFT_OUT) if name == "train" or own != "main" else 0
            if left_out:
                lines.append(
                    f"Overlap: {left_out:,} entries of {key_of_set(own)} are left out, since their "
                    "events are also in the validation or test files"
                )
        return lines


def _with_their_sets(splits: "Splits") -> list[tuple[str, str, "Split"]]:
    """Return each split's name, the name of the set that its events come from, and the split."""
    return [
        (name, "main" if split.events is splits.train.events else name, split)
        for name, split in splits._asdict().items()
    ]
