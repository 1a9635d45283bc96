"""Controls are experiments that test whether a simpler method does as well as a pruning round."""

from collections.abc import Callable

from tune_sr.study.controls import dense_longer, narrow, one_shot, random_mask, reinit
from tune_sr.study.controls.comparison import Comparison
from tune_sr.study.search.plan import Plan

CONTROLS: dict[str, Callable[[Comparison], Plan]] = {
    "dense_longer": dense_longer.plan,
    "one_shot": one_shot.plan,
    "random_mask": random_mask.plan,
    "reinit": reinit.plan,
    "narrow": narrow.plan,
}
