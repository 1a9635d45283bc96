"""Estimate which hyperparameters mattered in a round."""

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import create_trial

from tune_sr.support.optuna_notes import quiet_optuna
from tune_sr.tasks.metric import Metric

FEWEST_TRIALS = 6


def varied(trials: pd.DataFrame) -> list[str]:
    sections = ("model.", "training.", "quantization.")
    return [name for name in trials if name.startswith(sections) and trials[name].nunique() > 1]


def _distribution(values: pd.Series) -> BaseDistribution:
    if values.dtype.kind != "f":
        return CategoricalDistribution(values.unique().tolist())
    return FloatDistribution(values.min(), values.max(), log=bool(values.min() > 0))


def importances(trials: pd.DataFrame, metric: Metric) -> dict[str, float]:
    """Return PED-ANOVA importances that sum to one, or none with too few trials or hyperparameters."""
    column = f"val_{metric.name}"
    scored = trials[trials[column].notna()]
    known = {name: _distribution(scored[name]) for name in varied(scored) if scored[name].notna().all()}
    if len(scored) < FEWEST_TRIALS or len(known) < 2:
        return {}
    with quiet_optuna():
        study = optuna.create_study()
        for params, value in zip(scored[list(known)].to_dict("records"), scored[column], strict=True):
            study.add_trial(create_trial(params=params, distributions=known, value=metric.score(value)))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 3 / len(scored)))
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
