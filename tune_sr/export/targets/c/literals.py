"""Write numbers and text as C."""

import re
import string
from collections.abc import Iterable, Sequence

import numpy as np

from tune_sr.graph.nodes import UnsupportedError

_PER_LINE = 8
_INFINITIES = {np.inf: "INFINITY", -np.inf: "-INFINITY"}
# Without * ? and the backslash, text can end no comment, spell no trigraph and join no lines.
_HARMLESS = frozenset((string.ascii_letters + string.digits + " !#$%&'()+,-./:;<=>@[]^_{|}~").encode())


def quoted(text: str) -> str:
    """Return a string literal, which is also safe inside a comment."""
    content = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _HARMLESS else f"\\{byte:03o}" for byte in content) + '"'


def literal(value: int | str) -> str:
    return quoted(value) if isinstance(value, str) else str(int(value))


def identifier(text: str) -> str:
    """Return the text as a C identifier, with which the exported names start."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    return name if name[:1].isalpha() else f"model_{name.lstrip('_')}".rstrip("_")


def floats(values: np.ndarray | Sequence[float]) -> list[str]:
    """Return a literal for each value. Nine digits give a float32 back exactly."""
    given = np.asarray(values).ravel()
    with np.errstate(over="ignore"):
        rounded = given.astype(np.float32)
    if not (np.isfinite(rounded) | np.isinf(given)).all():
        raise UnsupportedError("a weight or a constant that is NaN, or too large for a float")
    return [_INFINITIES.get(value) or (f"{value:#.9g}f" if value else "0") for value in rounded.tolist()]


def doubles(values: np.ndarray | Sequence[float]) -> list[str]:
    if np.isnan(values).any():
        raise UnsupportedError("a weight or a constant that is NaN")
    return [_INFINITIES.get(value) or repr(value) for value in np.ravel(values).astype(float).tolist()]


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


class ConstantTables:
    """The constant arrays of one source file. Equal ones are written once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def floats(self, values: np.ndarray) -> str:
        return self._add("float", floats(values))

    def doubles(self, values: np.ndarray) -> str:
        return self._add("double", doubles(values))

    def indices(self, values: np.ndarray | Sequence[int]) -> str:
        return self._add("uint32_t", list(map(str, np.ravel(values).tolist())))

    def offsets(self, values: np.ndarray | Sequence[int]) -> str:
        """Return the name of a table of whole numbers that may be negative."""
        return self._add("int32_t", list(map(str, np.ravel(values).tolist())))

    def _add(self, kind: str, items: list[str]) -> str:
        lines = (",".join(items[start : start + _PER_LINE]) for start in range(0, len(items), _PER_LINE))
        body = ",\n".join(lines) or "0"  # C has no empty arrays.
        return self._names.setdefault((kind, body), f"nn_table_{len(self._names)}")

    def definitions(self) -> str:
        return "\n".join(
            f"static const {kind} {name}[] NN_TABLE = {{\n{body}}};"
            for (kind, body), name in self._names.items()
        )
