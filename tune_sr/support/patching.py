"""Change a library's attribute for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute during the block. Raise AttributeError if the library no longer has it."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def do_nothing(*arguments: object, **keywords: object) -> None:
    pass
