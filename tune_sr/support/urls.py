"""Keep the tokens in URLs out of everything that is stored or shown.

Where a URL enters the program, its user name and its query give way to a placeholder, as in
https://host/events.root?hidden. The whole URL stays in memory, for the code that opens it.
"""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from tune_sr.errors import PLACEHOLDER, URL, URL_ALONE, keep_secret, with_placeholder

_PLACEHOLDERS = re.compile(rf"(?<=://){PLACEHOLDER}(-\d+)?@|\?{PLACEHOLDER}(-\d+)?$")
_whole: dict[str, str] = {}  # maps a URL with placeholders to the whole URL


class HiddenUrls:
    """The URLs of one space, command or record. Those that differ only in what is hidden are numbered."""

    def __init__(self) -> None:
        self.whole: dict[str, str] = {}

    def hide(self, values: Any) -> Any:
        """Return these plain values with placeholders in their URLs."""
        _map_urls(values, self._reserve)
        return _map_urls(values, self._hidden)

    def _reserve(self, url: re.Match[str]) -> str:
        if has_placeholder(url[0]):
            self.whole.setdefault(url[0], _whole.get(url[0], url[0]))
        return url[0]

    def _hidden(self, url: re.Match[str]) -> str:
        if with_placeholder(url) == url[0]:
            return url[0]
        words = (PLACEHOLDER if n == 1 else f"{PLACEHOLDER}-{n}" for n in itertools.count(1))
        names = (with_placeholder(url, word) for word in words)
        return next(name for name in names if self.whole.setdefault(name, url[0]) == url[0])


def hidden(values: Any, urls: HiddenUrls | None = None) -> Any:
    """Return the values with placeholders in their URLs, which from now on stand for these URLs."""
    urls = urls or HiddenUrls()
    values = urls.hide(values)
    learn(urls.whole)
    return values


def hidden_in_record(values: Any) -> Any:
    """Hide the tokens that an earlier release stored. A token that the user gives now has priority."""
    urls = HiddenUrls()
    values = urls.hide(values)
    learn({name: url for name, url in urls.whole.items() if name not in _whole})
    for url in urls.whole.values():
        keep_secret(url)
    return values


def learn(whole: Mapping[str, str]) -> None:
    """Register the whole URL that each placeholder stands for, as a worker does with its driver's."""
    for name, url in whole.items():
        if name != url and _whole.get(name) != url:
            _whole[name] = url
            keep_secret(url)


def revealed(values: Any) -> Any:
    """Return the values with their URLs whole. A URL whose token is unknown keeps its placeholders."""
    return _map_urls(values, lambda url: _whole.get(url[0], url[0]))


def usable(values: Any) -> Any:
    """Return the values as users' code gets them. A URL whose token is unknown goes without it."""
    return _map_urls(revealed(values), lambda url: _PLACEHOLDERS.sub("", url[0]))


def has_placeholder(url: str) -> bool:
    return _PLACEHOLDERS.search(url) is not None


def _map_urls(values: Any, change: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(values, dict):
        return {_map_urls(key, change): _map_urls(item, change) for key, item in values.items()}
    if isinstance(values, list):
        return [_map_urls(item, change) for item in values]
    if isinstance(values, str) and "://" in values:
        is_alone = re.fullmatch(r"\S*://.*", values)
        return (URL_ALONE if is_alone else URL).sub(change, values)
    return values
