"""Load the user's code: from its original place if it is unchanged there, and else from the run's copy."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from tune_sr.data.storage.cache_folder import adding_to_cache
from tune_sr.errors import InputError
from tune_sr.spec import usercode
from tune_sr.spec.base import is_object
from tune_sr.spec.code import mentions, object_names
from tune_sr.spec.space import Space
from tune_sr.store import objects
from tune_sr.store.run import Run
from tune_sr.support.locks import exclusively
from tune_sr.support.urls import learn


@dataclass(frozen=True)
class UserCode:
    """Loads code without any check of trust. Code that a stored run names must go through `store.trust`."""

    bundles: dict[str, usercode.Bundle]  # by the name in the space
    run: Run | None = None
    urls: dict[str, str] = field(default_factory=dict, repr=False)  # with their tokens, for the workers

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        learn(self.urls)

    def load(self, name: str) -> Callable[..., Any]:
        bundle = self.bundles[name]
        if bundle.fingerprint:
            value = objects.supplied(bundle)
            return objects.unpickled(name, bundle, self._root(bundle) or Path()) if value is None else value
        from tune_sr.support.generators import seeded  # it needs torch

        with seeded(0):  # so that constants drawn at import are the same in every process
            return usercode.load(name, bundle, self._root(bundle))

    def _root(self, bundle: usercode.Bundle) -> Path | None:
        if bundle.root is None:  # an installed package
            return None
        if self.run is None or bundle.is_at(Path(bundle.root)):
            return Path(bundle.root)
        copy = objects.folder_in_cache(bundle)
        if not all((copy / name).resolve().is_relative_to(copy.resolve()) for name in bundle.files):
            raise InputError(f"{self.run.location}/run.json is damaged: it names code outside the run.")
        if not bundle.is_at(copy):
            with adding_to_cache(), exclusively(copy):
                if not bundle.is_at(copy):
                    self.run.fetch_code(bundle.digest, bundle.files, copy)
                if not bundle.is_at(copy):
                    raise InputError(
                        f"{self.run.location}/code/{bundle.digest} is not the code that the search stored: "
                        "it was edited or damaged. Restore it from a copy."
                    )
        return copy


def find_code(
    space: Space, stored: Mapping[str, usercode.Bundle] | None = None
) -> dict[str, usercode.Bundle]:
    """Locate all code that a space names. `stored` supplies the trusted, pickled objects of a resumed run."""
    names = dict.fromkeys(object_names(space.settings.model_dump()))
    bundles = {name: _object(name, space, (stored or {}).get(name)) for name in names}
    for mention in mentions(space.settings):
        if mention.name not in bundles and not is_object(mention.name):
            with space.document.blaming(mention.key):
                bundles[mention.name] = usercode.find(mention.name, space.document.folder(mention.key))
    return bundles


def given_object(name: str, space: Space) -> object:
    """Return the caller's object of this name, or None."""
    if name.startswith("__main__:"):
        with suppress(AttributeError):
            return attrgetter(name.partition(":")[2])(sys.modules["__main__"])
    return space.document.objects.get(name)


def _object(name: str, space: Space, stored: usercode.Bundle | None) -> usercode.Bundle:
    value = given_object(name, space)
    if value is None and stored is None:
        raise InputError(
            f"{name} stands for an object of a script or a notebook, and this process has none of that name. "
            "Pass the object to tune_sr.search there, or write file.py:callable."
        )
    # URL tokens are hidden only in the data's objects: each search supplies them, but a model loads alone.
    urls = space.document.urls if name in object_names(space.settings.data.model_dump()) else None
    bundle = stored if value is None else objects.bundle_object(name, value, urls)
    assert bundle is not None
    return stored if stored and stored.fingerprint == bundle.fingerprint else bundle
