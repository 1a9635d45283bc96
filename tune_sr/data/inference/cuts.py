"""Put together a `data.cut` that removes the few events which `check` would refuse."""

import numpy as np

_MOST_CHARACTERS = 3000


def quoted(branch: str) -> str:
    """Return the branch's name as an expression must spell it."""
    is_plain = branch.isascii() and branch.isidentifier() and branch not in _RESERVED
    return branch if is_plain else f"`{branch}`"


_RESERVED = {"and", "or", "not", "in", "is", "pi", "true", "false", "True", "False", "None"}


class Cut:
    """The conditions so far, and the events that fail them. `classes` has a number for each event."""

    def __init__(self, classes: np.ndarray) -> None:
        self._classes = classes
        self._conditions: list[str] = []
        self.removed = np.zeros(len(classes), bool)

    def __str__(self) -> str:
        return " and ".join(self._conditions)

    def allows(self, failing: np.ndarray, share: float) -> bool:
        """Return whether removing these events too would cost no class more than this share, or one event."""
        if not (failing & ~self.removed).any():
            return True
        labelled = self._classes >= 0
        sizes = np.bincount(self._classes[labelled])
        lost = np.bincount(self._classes[labelled], (failing | self.removed)[labelled])
        is_small = (lost <= np.maximum(share * sizes, sizes > 2)).all()
        return bool(is_small) and len(str(self)) < _MOST_CHARACTERS

    def require(self, condition: str, failing: np.ndarray) -> None:
        """Add the condition, unless the events that fail it are gone already."""
        if (failing & ~self.removed).any():
            self._conditions.append(condition)
            self.removed = self.removed | failing
