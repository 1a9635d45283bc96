"""Where the slots live, and how much stack a call may take."""

from dataclasses import dataclass

from tune_sr.export.c.network import PANEL

_MOST_ON_STACK = 96 * 1024
_FRAMES = 16 * 1024  # bounds all else on the stack


@dataclass(frozen=True)
class Workspace:
    slots: int

    @property
    def bytes(self) -> int:
        """With the widest vectors."""
        return 4 * PANEL * self.slots

    @property
    def on_heap(self) -> bool:
        return self.bytes > _MOST_ON_STACK

    @property
    def stack_bytes(self) -> int:
        return _FRAMES + (0 if self.on_heap else self.bytes)
