"""Read YAML into plain values, remembering where each one was written."""

import functools
import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, MappingStartEvent, NodeEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from tune_sr.errors import InputError, redacted
from tune_sr.support.json_values import Json
from tune_sr.support.urls import HiddenUrls, hidden, revealed

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
MAX_DEPTH = 30
OBJECT = "object:"  # what the name of a Python caller's object starts with
MODULE = ".module"  # the ending of such a name, if the object is a network that is already built
_MOST_LISTED = 1000  # values of an array that becomes a list; a larger one stays an object

Key = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_TYPED_SCALARS = {_TAG + name for name in ("int", "float", "bool", "null")}
_PLAIN = {_TAG + name for name in ("str", "timestamp", "value", "merge", "map", "seq")}


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


class Mistake(Exception):
    """An error at a key, raised by code that does not know the file. `Document.error` adds the line."""

    def __init__(self, key: Key, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class _Place:
    label: str
    folder: Path  # what a relative path written here is relative to


@dataclass
class Document:
    values: Json
    places: dict[Key, _Place] = field(repr=False)
    objects: dict[str, object] = field(default_factory=dict, repr=False)  # by the names that stand for them
    path: Path | None = None  # of the file that it was read from
    urls: HiddenUrls = field(default_factory=HiddenUrls, repr=False)

    def __post_init__(self) -> None:
        self.values = hidden(self.values, self.urls)

    def _place(self, key: Key) -> _Place:
        return next(self.places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self.places)

    def folder(self, key: Key) -> Path:
        return self._place(key).folder

    def error(self, key: Key, message: str) -> InputError:
        return InputError(": ".join(filter(None, (self._place(key).label, dotted(key), message))))

    @contextmanager
    def blaming(self, key: Key) -> Iterator[None]:
        """Add a key and its line to an InputError that the block raises."""
        try:
            yield
        except InputError as error:
            raise self.error(key, str(error)) from None

    def set(self, assignment: str) -> None:
        """Apply one KEY=VALUE of the command line."""
        name, equals, text = assignment.partition("=")
        key = tuple(name.strip().split("."))
        if not equals or not all(key):
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as --set training.epochs=5.")
        label = f"--set {redacted(assignment)}"
        is_path = key[-1] == "files" and (os.path.exists(text) or not text.startswith(("[", '"', "'")))
        value = text if is_path else _YamlReader(label, Path.cwd()).parse(text)
        parent = values = revealed(self.values)
        for part in key[:-1]:
            child = parent.get(part)
            if child is None:
                parent[part] = {}
            elif key[0] == "data" and part in ("inputs", "targets") and not isinstance(child, dict):
                parent[part] = {"files": child}
            elif isinstance(child, str):
                parent[part] = {"name": child}
            elif not isinstance(child, dict):
                raise InputError(f"{label}: '{part}' holds no keys. Set it as a whole.")
            parent = parent[part]
        parent[key[-1]] = value
        self.urls = HiddenUrls()
        self.values = hidden(values, self.urls)
        self.places = {known: place for known, place in self.places.items() if known[: len(key)] != key}
        for n in range(1, len(key) + 1):
            self.places.setdefault(key[:n], _Place(label, Path.cwd()))


def read_document(source: str | os.PathLike[str] | Mapping[str, Any]) -> Document:
    if isinstance(source, Mapping):
        objects: dict[str, object] = {}
        return Document(_plain(source, objects), {(): _Place("the space", Path.cwd())}, objects)
    path = Path(source)
    parser = _YamlReader(str(path), path.absolute().parent)
    values = parser.parse(_read_bytes(path))
    if not isinstance(values, dict):
        raise InputError(f"{path}: a space needs the keys 'task' and 'data'. `tune-sr init` writes one.")
    return Document(values, parser.places | {(): _Place(str(path), parser.folder)}, path=path.absolute())


def _plain(value: Any, objects: dict[str, object]) -> Any:
    """Copy a Python caller's space into plain values. Any other object is named, and put into `objects`."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item, objects) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, objects) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_array = hasattr(value, "tolist") and not callable(value)
    if is_array and math.prod(getattr(value, "shape", ())) <= _MOST_LISTED:
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return _named(value, objects)


def _named(value: Any, objects: dict[str, object]) -> str:
    inner = value.func if isinstance(value, functools.partial) else value
    own = getattr(inner, "__name__", None) or type(inner).__name__
    stem = OBJECT + re.sub(r"\W", "", own)
    ending = MODULE if hasattr(value, "state_dict") and not isinstance(value, type) else ""
    names = (f"{stem}{f'_{count}' if count > 1 else ''}{ending}" for count in itertools.count(1))
    name = next(name for name in names if objects.get(name, value) is value)
    objects[name] = value
    return name


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a space file; `tune-sr init` writes one.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: over the limit of 1 MB for a space. Name the YAML file, not the data.")
    return raw


def _syntax_hints(error: MarkedYAMLError, text: str) -> str:
    hints = ""
    if "'\\t'" in str(error.problem):
        hints += " Indent with spaces, not tabs."
    if "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        hints += f" Line {line} has a no-break space: type a plain one."
    return hints


class _YamlReader:
    """Builds values from YAML nodes itself, to record their lines, limit aliases and construct no objects."""

    def __init__(self, label: str, folder: Path) -> None:
        self.label, self.folder = label, folder
        self.places: dict[Key, _Place] = {}
        self._yaml = YAML(typ="safe", pure=True)
        self._count = 0

    def parse(self, content: bytes | str) -> Any:
        try:
            self._refuse_too_much(content)
            node = self._yaml.compose(content)
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            context = f"{error.context}: " if error.context else ""
            raise InputError(
                f"{self.label}, line {mark.line + 1}: not valid YAML ({context}{error.problem})."
                f"{_syntax_hints(error, mark.buffer)}"
            ) from None
        except ReaderError as error:
            raise InputError(
                f"{self.label}, position {error.position}: not UTF-8 text ({error.reason}). "
                "Save the file as UTF-8."
            ) from None
        except (YAMLError, AssertionError) as error:  # ruamel asserts on an unknown %YAML version
            raise InputError(f"{self.label}: not valid YAML ({str(error).splitlines()[0]}).") from None
        return None if node is None else self._value(node, (), 0)

    def _refuse_too_much(self, content: bytes | str) -> None:
        """Refuse a huge or deeply nested file while scanning it, since building its nodes can take 30 s."""
        values = 0.0
        shares = [1.0]  # what an item counts in each open collection: a key and its value count a half each
        for event in YAML(typ="safe", pure=True).parse(content):
            if isinstance(event, NodeEvent):
                values += shares[-1]
            if isinstance(event, CollectionStartEvent):
                shares.append(0.5 if isinstance(event, MappingStartEvent) else 1.0)
            elif isinstance(event, CollectionEndEvent):
                shares.pop()
            if values > MAX_VALUES:
                raise InputError(
                    f"{self.label}: over the limit of {MAX_VALUES:,} values. "
                    "Use a range in place of a long grid, or a glob in place of a long list of files."
                )
            if len(shares) > MAX_DEPTH + 2:
                raise InputError(f"{self.label}: nested more than {MAX_DEPTH} levels deep.")

    def _at(self, node: Node) -> str:
        return f"{self.label}, line {node.start_mark.line + 1}"

    def _value(self, node: Node, key: Key, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise InputError(
                f"{self.label}: over the limit of {MAX_VALUES:,} values once its aliases are expanded. "
                "Use fewer aliases, or a glob in place of a long list of files."
            )
        if depth > MAX_DEPTH:
            raise InputError(f"{self._at(node)}: nested more than {MAX_DEPTH} levels deep, or an alias loop.")
        self.places.setdefault(key, _Place(self._at(node), self.folder))
        if node.tag in _TYPED_SCALARS and isinstance(node, ScalarNode):
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise InputError(f"{self._at(node)}: cannot read '{node.value[:40]}'.") from None
        if node.tag not in _PLAIN:
            raise InputError(f"{self._at(node)}: the tag {node.tag} is not allowed. Write a plain value.")
        if isinstance(node, SequenceNode):
            return [self._value(item, (*key, n), depth + 1) for n, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, key, depth)
        return node.value

    def _mapping(self, node: MappingNode, key: Key, depth: int) -> Json:
        values: Json = {}
        seen: dict[str, Node] = {}
        merged: list[Node] = []
        for name_node, item in node.value:
            if not isinstance(name_node, ScalarNode):
                raise InputError(f"{self._at(name_node)}: a key must be a plain name.")
            name = name_node.value
            if name in seen:
                raise InputError(
                    f"{self._at(name_node)}: {dotted((*key, name))}: this key is repeated "
                    f"(first on line {seen[name].start_mark.line + 1}). Keep one."
                )
            seen[name] = name_node
            if name_node.tag == _TAG + "merge":
                merged = item.value if isinstance(item, SequenceNode) else [item]
                continue
            self.places.setdefault((*key, name), _Place(self._at(name_node), self.folder))
            values[name] = self._value(item, (*key, name), depth + 1)
        for item in merged:
            inherited = self._value(item, key, depth + 1)
            if not isinstance(inherited, dict):
                raise InputError(f"{self._at(item)}: '<<' merges mappings only.")
            values = inherited | values
        return values


def to_yaml(values: Mapping[str, Any]) -> str:
    text, yaml = io.StringIO(), YAML()
    yaml.default_flow_style = None
    yaml.dump(values, text)
    return text.getvalue()
