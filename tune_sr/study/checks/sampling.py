"""Try a user's sampler on made-up scores, since many need a package or fail only after their first trials."""

from typing import Any

import numpy as np

from tune_sr.errors import InputError, listing
from tune_sr.spec import distributions as dist
from tune_sr.spec.base import is_code
from tune_sr.spec.functions import name_of
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import search_tree, trial_counts
from tune_sr.spec.usercode import Code
from tune_sr.study.search.own_sampler import OwnSampler, Past
from tune_sr.study.search.sampler import fixed_part

_USUAL_STARTUP = 10  # trials, for a sampler that does not say how many it draws at random


def check_sampler(settings: Settings, code: Code) -> list[str]:
    """Raise InputError if the user's sampler cannot search the space, and return any warnings."""
    name, counts = name_of(settings.search.sampler), trial_counts(settings)
    if not is_code(name):
        return []
    trees = [search_tree(settings, number) for number in range(len(counts))]
    found = []
    for tree in {repr(tree): tree for tree in trees}.values():
        trials = max(count for count, other in zip(counts, trees, strict=True) if other == tree)
        points, at_random = _dry_run(settings, code, tree, trials)
        if unsupported := at_random & _unconditional(tree):
            raise InputError(
                f"search.sampler: {name} cannot search {listing(sorted(unsupported))}, and would draw that "
                "at random. Use a range or one value there, or choose another sampler. To accept random "
                "draws, give the sampler warn_independent_sampling: false."
            )
        if at_random:
            found.append(f"{name} draws the values inside options at random: {listing(sorted(at_random))}.")
        if _dry_run(settings, code, tree, min(trials, 2))[0] != points[:2]:
            found.append(
                f"the draws of {name} do not follow from the seed, so this search cannot be repeated. "
                "Name a class or a function with an argument 'seed', or seed the sampler yourself."
            )
    return list(dict.fromkeys(found))


def _dry_run(settings: Settings, code: Code, tree: Any, trials: int) -> tuple[list[dist.Point], set[str]]:
    """Search with random scores until the sampler learns. Return the points, and what it could not search."""
    objectives, scores = 1 + len(settings.search.costs), np.random.default_rng(0)
    sampler = OwnSampler(settings.search.sampler, code, tree, settings.seed, objectives)
    history: dict[int, Past] = {}
    for number in range(min(trials, getattr(sampler.sampler, "_n_startup_trials", _USUAL_STARTUP) + 2)):
        point = sampler.next_point(number, history, lambda n: fixed_part(tree, n, None, sampler.name))
        history[number] = Past(point, [], has_ended=True, values=scores.random(objectives).tolist())
    return [past.point for past in history.values()], sampler.drawn_at_random


def _unconditional(tree: Any) -> set[str]:
    """Return the names of the distributions that every trial draws from."""
    found = list(dist.walk(tree))
    options = [one.options for one in found if isinstance(one, dist.Choice)]
    return {one.name for one in found} - {one.name for own in options for one in dist.walk(list(own))}
