"""A run's user code. It runs from where it was written if it is unchanged, and else from the run's copy."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from tune_sr.data.cache import cache_root
from tune_sr.spec import usercode
from tune_sr.store.run import Run


@dataclass(frozen=True)
class UserCode:
    bundles: dict[str, usercode.Bundle]  # by the name in the space
    run: Run | None = None

    def load(self, name: str) -> Callable[..., Any]:
        bundle = self.bundles[name]
        return usercode.load(name, bundle, self._root(bundle))

    def _root(self, bundle: usercode.Bundle) -> Path | None:
        if bundle.root is None:  # an installed package
            return None
        if self.run is None or bundle.is_at(Path(bundle.root)):
            return Path(bundle.root)
        copy = cache_root() / f"code-{bundle.digest}"
        copy.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{copy}.lock"):
            if not bundle.is_at(copy):
                self.run.fetch_code(bundle.digest, bundle.files, copy)
        return copy
