"""Draw an experiment's trials with any Optuna sampler.

Such a sampler may keep state that cannot be saved. So a launch makes a new one, and replays the recorded
trials to it: it is asked and told in the order of the first time, and so reaches the same state.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from tune_sr.errors import InputError
from tune_sr.spec import distributions as dist
from tune_sr.spec.for_optuna import draw_point, startup_trials
from tune_sr.spec.functions import UserFunction, arguments_of, name_of
from tune_sr.spec.usercode import Code, with_objects
from tune_sr.support.generators import seeded
from tune_sr.support.optuna_notes import quiet_optuna
from tune_sr.support.seeds import derive

_FALLBACK = re.compile(r"parameter `(.+?)` in .* is sampled independently")


class Past(NamedTuple):
    """A trial that has been drawn."""

    point: dist.Point
    drawn_beside: list[int]  # the trials that were running when it was drawn
    has_ended: bool
    values: list[float] | None  # to minimise; None if it cannot win


class OwnSampler:
    """Serves one experiment for one launch. `objectives` is the number of values that a trial ends with."""

    def __init__(
        self, setting: str | UserFunction, code: Code, tree: Any, seed: int, objectives: int
    ) -> None:
        self.name, self._tree, self._seed = name_of(setting), tree, seed
        self.drawn_at_random: set[str] = set()  # the distributions that the sampler says it cannot search
        self._make = partial(_make, setting, code, seed, startup_trials(tree))
        self._directions = [StudyDirection.MINIMIZE] * objectives
        self._start()

    def _start(self) -> None:
        with self._running("make"):
            self.sampler = self._make()
            self._study = optuna.create_study(sampler=self.sampler, directions=self._directions)
        # A sampler that has tried every point calls `stop`, which raises outside Optuna's own loop.
        vars(self._study)["stop"] = lambda: None
        self._drawn: set[int] = set()
        self._open: dict[int, optuna.Trial] = {}  # the trials that it has not been told the end of
        self._worst: list[float] | None = None

    def next_point(
        self, number: int, history: Mapping[int, Past], fixed: Callable[[int], dist.Point]
    ) -> dist.Point:
        """Return trial `number`'s point. `fixed` gives the values of a trial that are not the sampler's."""
        if self._drawn - history.keys():  # a trial was withdrawn before it began
            self._start()
        for earlier in sorted(history.keys() - self._drawn):
            past = history[earlier]
            self._tell(history, but=past.drawn_beside)
            if self._ask(earlier, fixed(earlier)) != past.point:  # an unseeded sampler, or another version
                with self._running("fail", earlier):
                    self._study.tell(self._open[earlier], state=TrialState.FAIL)
                self._ask(earlier, past.point)
        self._tell(history, but=[])
        return self._ask(number, fixed(number))

    def _ask(self, number: int, fixed: dist.Point) -> dist.Point:
        with self._running("ask", number):
            if fixed:
                self._study.enqueue_trial(fixed)
            self._open[number] = self._study.ask()
            self._drawn.add(number)
            return draw_point(self._open[number], self._tree)

    def _tell(self, history: Mapping[int, Past], but: list[int]) -> None:
        """Report the trials that have ended. One that cannot win counts as the worst so far.

        Most samplers ignore failed and pruned trials, and would go on proposing their values.
        """
        ended = [number for number in sorted(self._open.keys() - set(but)) if history[number].has_ended]
        for values in filter(None, (history[number].values for number in ended)):
            self._worst = list(map(max, values, self._worst or values))
        for number in ended:
            told = history[number].values or self._worst
            with self._running("tell", number):
                self._study.tell(self._open.pop(number), told, None if told else TrialState.FAIL)

    @contextmanager
    def _running(self, *occasion: str | int) -> Iterator[None]:
        """Run the sampler's code with the global generators seeded, and name it in any error."""
        try:
            with seeded(derive(self._seed, *occasion)), quiet_optuna() as logged:
                yield
            matches = (_FALLBACK.search(record.getMessage()) for record in logged)
            self.drawn_at_random |= {match[1] for match in matches if match}
        except ImportError as error:
            raise InputError(
                f"search.sampler: {self.name} needs a package that cannot be imported ({error}). "
                "Install it, or choose another sampler."
            ) from None
        except InputError as error:
            raise InputError(f"search.sampler: {self.name} {error}") from None
        except Exception as error:
            raise InputError(f"search.sampler: {self.name} fails on this space with {error!r}.") from error


def _make(setting: str | UserFunction, code: Code, seed: int, startup: int) -> optuna.samplers.BaseSampler:
    make: Any = code(name_of(setting))
    if isinstance(make, optuna.samplers.BaseSampler):
        return copy.deepcopy(make)
    declared = _parameters(make)
    defaults: dict[str, int] = {"seed": seed} if "seed" in declared else {}
    if "n_startup_trials" in declared:
        default = declared["n_startup_trials"].default
        defaults["n_startup_trials"] = min(default, startup) if isinstance(default, int) else startup
    made = make(**defaults | with_objects(arguments_of(setting), code))
    if not isinstance(made, optuna.samplers.BaseSampler):
        raise InputError(f"gives a {type(made).__name__}. It must give an optuna.samplers.BaseSampler.")
    return made


def _parameters(make: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a callable's parameters, with those that a class passes on to its bases in `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    for each in inspect.getmro(make) if isinstance(make, type) else [make]:
        own = inspect.signature(each).parameters
        found = dict(own) | found
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
            break
    return found
