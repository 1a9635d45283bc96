"""SIGINT and SIGTERM end the command in order, wherever they find it."""

import signal
from types import FrameType

_received: list[int] = []


def install() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle)


def _handle(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    if len(_received) != 2:  # a second signal often comes with the first, and must not cut the clean-up short
        raise KeyboardInterrupt


def check() -> None:
    """Raise again, in case a library has swallowed the first time."""
    if _received:
        raise KeyboardInterrupt


def exit_status() -> int | None:
    return 128 + _received[0] if _received else None
