"""The errors that users see, and helpers for wording them without giving away a token."""

import difflib
import errno
import importlib
import re
from collections.abc import Iterable
from types import ModuleType
from urllib.parse import unquote

PLACEHOLDER = "hidden"  # what stands for a URL's user name or query

_SCHEME = r"(?P<scheme>\b[a-z][a-z0-9]{0,15}://)"
_USER = r"(?:(?P<user>[^/?\s]*|[^/?:\[\s]*:(?!\d*/)[^\s@]*)@)?"  # a password may hold slashes, unlike a port
# Inside a sentence, a URL ends at a space or a quote. A URL that is a whole string may contain those.
URL = re.compile(
    rf"""{_SCHEME}{_USER}(?P<place>[^?\s'"]*)(?:\?(?P<query>[^\s'"]*[^\s'".,:;)]))?""", re.IGNORECASE
)
URL_ALONE = re.compile(rf"{_SCHEME}{_USER}(?P<place>[^?]*)(?:\?(?P<query>.+))?", re.IGNORECASE)
# Any parameter of a query may be a token, except these.
_PUBLIC = re.compile(
    rf"{PLACEHOLDER}(-\d+)?|(download|dl|raw|inline|format|version|ref|scheme)=[\w.]{{0,8}}"
    r"|(region|endpoint_override)=([\w.:/-]|%3A|%2F)*"
)
_SHORTEST_TOKEN = 8  # characters; a shorter text is known as a token only by its place in a URL

_tokens: set[str] = set()


class _Worded(Exception):
    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class InputError(_Worded, ValueError):
    """A mistake in the command, the space or the data. The command exits with status 2."""


class SearchError(_Worded, RuntimeError):
    """Work that could not be finished. The command exits with status 1."""


def is_full(error: OSError) -> bool:
    """Return whether the error says that a disk is full, over its quota, or read-only."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def suggest(name: object, valid: Iterable[str]) -> str:
    """Return advice on an unknown name: the nearest valid name, if one is near, and the list of all."""
    names = list(valid)
    lowered = {known.lower(): known for known in names}
    near = difflib.get_close_matches(str(name).lower(), lowered, n=1, cutoff=0.5)
    guess = f"Did you mean '{lowered[near[0]]}'? " if near else ""
    return f"{guess}Choose from: {listing(names)}."


def listing(names: Iterable[object], most: int = 40) -> str:
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "(none)") + more


def printable(text: str) -> str:
    """Return the text without tokens, and without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", redacted(text))


def redacted(text: str) -> str:
    """Return a message or a log without the tokens that this process knows, and any others in its URLs."""
    for token in sorted((token for token in tuple(_tokens) if token in text), key=len, reverse=True):
        text = text.replace(token, PLACEHOLDER)
    return URL.sub(with_placeholder, text) if "://" in text else text


def keep_secret(url: str) -> None:
    """Have `redacted` remove this URL's tokens also where a library repeats them without the URL."""
    for found in URL_ALONE.finditer(url):
        user, query = _secret(found["user"]), _secret(found["query"])
        parts = [user, *user.split(":", 1), query, *(one.split("=", 1)[-1] for one in query.split("&"))]
        forms = {form for part in parts for form in (part, unquote(part), *unquote(part).split())}
        _tokens.update(form for form in forms if len(form) >= _SHORTEST_TOKEN and form not in found["place"])


def with_placeholder(url: re.Match[str], word: str = PLACEHOLDER) -> str:
    """Return a match of `URL` with this word in place of its user name and its query."""
    user = "" if url["user"] is None else f"{word if _secret(url['user']) else url['user']}@"
    query = "" if url["query"] is None else f"?{word if _secret(url['query']) else url['query']}"
    return f"{url['scheme']}{user}{url['place']}{query}"


def _secret(part: str | None) -> str:
    return "" if part is None or all(map(_PUBLIC.fullmatch, part.split("&"))) else part


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise InputError(
            f"{purpose} needs the package '{module}'. Install tune-sr's extra [{extra}]: "
            f'in a clone, pip install ".[{extra}]".'
        ) from None
