"""Convert our distributions to Optuna's."""

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tune_sr.spec import distributions as dist


def optuna_distribution(found: dist.Distribution) -> BaseDistribution:
    """Return Optuna's form of a distribution. A choice is among its options' indices, as in a point."""
    if isinstance(found, dist.Choice):
        return CategoricalDistribution(range(len(found.options)))
    if found.step:
        return IntDistribution(int(found.low), int(found.high), step=found.step)
    return FloatDistribution(found.low, found.high, log=found.log)
