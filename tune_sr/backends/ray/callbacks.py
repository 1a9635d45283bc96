"""Create and call users' Tune callbacks."""

import traceback
from functools import partial, partialmethod
from typing import Any

from ray import tune

from tune_sr.backends.ray.context import REPORT
from tune_sr.errors import InputError, SearchError
from tune_sr.store.records import Status
from tune_sr.training.problem import Problem

_BROKEN = (Status.DIVERGED, Status.FAILED)
_HOOKS = [name for name in vars(tune.Callback) if name.startswith("on_") or name == "setup"]


def make_callbacks(problem: Problem) -> dict[str, tune.Callback]:
    """Return the callbacks by their names in the space. A callable may return one, or a list."""
    made = {}
    for name in problem.settings.search.callbacks:
        given: Any = problem.code.load(name)
        try:
            returned = given if isinstance(given, tune.Callback) else given()
        except Exception as error:
            raise InputError(f"search.callbacks: {name} raises {error!r}.") from None
        for place, callback in enumerate(returned if isinstance(returned, list | tuple) else [returned]):
            if not isinstance(callback, tune.Callback):
                raise InputError(
                    f"search.callbacks: {name} returned {type(callback).__name__}. "
                    "It must return a ray.tune.Callback."
                )
            made[f"{name}[{place}]" if place else name] = callback
    return made


class Relay(tune.Callback):
    """Passes each hook on to users' callbacks, to which a diverged or failed trial ends as an error.

    Tune would swallow the errors of some hooks, so they all run through `guarded`.
    """

    def __init__(self, callbacks: dict[str, tune.Callback], guarded: Any) -> None:
        self._callbacks, self._guarded = callbacks, guarded

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its hooks for a restore that is never asked for

    def relay(self, hook: str, **info: Any) -> None:
        info.get("result", {}).pop(REPORT, None)
        if hook == "on_trial_complete" and info["trial"].last_result.get("status") in _BROKEN:
            hook = "on_trial_error"
        for name, callback in self._callbacks.items():
            self._guarded(partial(_call, name, getattr(callback, hook), info))


def _call(name: str, hook: Any, info: dict[str, Any]) -> None:
    try:
        hook(**info)
    except Exception as error:
        raise SearchError(
            f"the callback {name} failed. Mend it or remove it, and run the same command again.\n"
            + "".join(traceback.format_exception(error)).rstrip()
        ) from None


for _hook in _HOOKS:
    setattr(Relay, _hook, partialmethod(Relay.relay, _hook))
