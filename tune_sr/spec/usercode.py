"""Find, copy and import the code that a space names as file.py:callable or package.module:callable."""

import ast
import copy
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tune_sr.errors import InputError, suggest
from tune_sr.spec.base import is_object
from tune_sr.spec.functions import UserFunction, arguments_of, name_of
from tune_sr.support.json_values import Json
from tune_sr.support.urls import usable

Code = Callable[[str], Callable[..., Any]]  # from a name in the space to what it names

# The folder and the digest of the file that each module name was last imported from.
_owners: dict[str, tuple[str, str]] = {}


@dataclass(frozen=True)
class Bundle:
    """A user's module and the local files that it imports. An installed module has no root and no files."""

    module: str
    root: str | None = None
    files: dict[str, str] = field(default_factory=dict)  # path below the root -> SHA-256
    # A pickled object has a hash from store.fingerprint, and the Python version that can read it.
    fingerprint: str | None = None
    python: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()[:16]

    def is_at(self, root: Path) -> bool:
        return all(
            (root / name).is_file() and sha256_of(root / name) == sha for name, sha in self.files.items()
        )


def find(name: str, folder: Path) -> Bundle:
    """Locate the code of a name written in a space in `folder`, without running it."""
    where = name.rpartition(":")[0]
    if where.endswith(".py"):
        path = (folder / Path(where).expanduser()).resolve()
        if not path.is_file():
            present = [file.name for file in path.parent.glob("*.py")]
            raise InputError(f"there is no file {path}. {suggest(path.name, present)}")
        root = path.parent
        while (root / "__init__.py").is_file():
            root = root.parent
        return _bundle(".".join(path.relative_to(root).with_suffix("").parts), root, path)
    installed = [Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib")]
    for entry in (folder, Path.cwd(), *map(Path, sys.path)):
        root = entry.resolve()
        if root.name in ("site-packages", "dist-packages") or any(map(root.is_relative_to, installed)):
            continue
        if not where.startswith("tune_sr.") and (files := _module_files(where, root)):
            return _bundle(where, root, files[0])
    top = where.partition(".")[0]
    if not top.isidentifier() or not (PathFinder.find_spec(top) or importlib.util.find_spec(top)):
        raise InputError(f"there is no module '{where}'. Install it, or write path/to/file.py:callable.")
    return Bundle(where)


def load(name: str, bundle: Bundle, root: Path | None) -> Callable[..., Any]:
    """Import the named callable from `root`. An error in the user's code propagates unchanged."""
    module = _import(bundle, root) if root else _import_installed(bundle.module)
    attribute = name.rpartition(":")[2]
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{name}: there is no '{attribute}' in it. {suggest(attribute, own)}") from None
    if not callable(found):
        raise InputError(f"{name}: is not a class or a function.")
    return found


def with_objects(arguments: Any, code: Code) -> Any:
    """Return the arguments with objects in place of their names, and URLs whole. A network is copied."""
    if isinstance(arguments, dict):
        return {usable(key): with_objects(value, code) for key, value in arguments.items()}
    if isinstance(arguments, list):
        return [with_objects(value, code) for value in arguments]
    return copy.deepcopy(code(arguments)) if is_object(arguments) else usable(arguments)


def bound(setting: str | UserFunction, code: Code) -> Callable[..., Any]:
    """Return the user's function with its arguments. A class is made with them, and a network is copied."""
    found, arguments = code(name_of(setting)), with_objects(arguments_of(setting), code)
    if isinstance(found, type):
        return found(**arguments)
    if hasattr(found, "state_dict"):
        return copy.deepcopy(found)
    return functools.partial(found, **arguments) if arguments else found


def unexpected_argument(
    function: Callable[..., Any], arguments: Json, positional: Sequence[str] = ()
) -> tuple[str, str] | None:
    """Return the key that makes `function(*positional, **arguments)` fail and the reason, or else None."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    unknown = sorted(arguments.keys() - signature.parameters.keys())
    if unknown and not takes_any:
        return unknown[0], f"your code takes no such argument. {suggest(unknown[0], signature.parameters)}"
    try:
        signature.bind_partial(*positional, **arguments)
    except TypeError as error:
        return "name", f"is called with {', '.join(positional)} first, and then its arguments: {error}."
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        return "name", f"{error}. Add it beside 'name'."
    return None


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _module_files(module: str, root: Path) -> list[Path]:
    if not module:
        return []
    base = root.joinpath(*module.split("."))
    return [path for path in (base.with_name(f"{base.name}.py"), base / "__init__.py") if path.is_file()]


def _imported(path: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the files below the roots that `path` may import, also inside its functions."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return  # importing it will show the user the error
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = (getattr(node, "module", None) or "").split(".")
            level = getattr(node, "level", 0)
            folders = path.parents[level - 1 : level] if level else roots
            for alias in node.names:
                parts = [part for part in (*prefix, *alias.name.split(".")) if part]
                for root in folders:
                    for n in range(len(parts)):
                        yield from _module_files(".".join(parts[: n + 1]), root)


def _bundle(module: str, root: Path, path: Path) -> Bundle:
    files: dict[str, str] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if not file.is_relative_to(root) or (name := file.relative_to(root).as_posix()) in files:
            continue
        if name.startswith("tune_sr/"):  # a space beside a clone of this package
            continue
        files[name] = sha256_of(file)
        packages = [folder / "__init__.py" for folder in file.parents if folder != root]
        waiting += [*_imported(file, [path.parent, root]), *filter(Path.is_file, packages)]
    return Bundle(module, str(root), files)


def _import_installed(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name and f"{module}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module '{module}'. Install it on every node.") from None
        raise


def _import(bundle: Bundle, root: Path) -> ModuleType:
    main = next(iter(bundle.files))
    folders = list(dict.fromkeys(map(str, ((root / main).parent, root))))
    sys.path[:] = folders + [entry for entry in sys.path if entry not in folders]
    importlib.invalidate_caches()
    # Two runs opened in one process may both have a model.py or a blocks.py. Forget the other's.
    for name, sha in bundle.files.items():
        owner = (str(root), sha)
        if _owners.get(Path(name).stem) != owner:
            _drop_bytecode(root / name)
        for alias in {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), Path(name).stem}:
            if _owners.setdefault(alias, owner) != owner:
                _forget(_owners[alias][0])
                _owners[alias] = owner
    known = sys.modules.get(bundle.module)
    if known and getattr(known, "__file__", None) == str(root / main):
        return known
    if "." in bundle.module or main.endswith("__init__.py"):
        return importlib.import_module(bundle.module)
    name = f"{bundle.module}_{bundle.digest}" if known else bundle.module  # never displace a module in use
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, root / main)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _drop_bytecode(source: Path) -> None:
    """Delete cached bytecode. Python checks only the source's size and time, which an edit may keep."""
    with suppress(OSError):
        Path(importlib.util.cache_from_source(source)).unlink()


def _forget(root: str) -> None:
    ours = {alias for alias, owner in _owners.items() if owner[0] == root}
    for name in ours | {alias.partition(".")[0] for alias in ours}:
        module = sys.modules.get(name)
        if module and (getattr(module, "__file__", None) or root).startswith(root):
            del sys.modules[name]
