"""The stored summary of a classifier's predictions, which the report draws."""

import math

from tune_sr.support.json_values import Measured, Record


class RocCurve(Record):
    false: list[Measured]  # the rates of false and of true positives
    true: list[Measured]
    auc: Measured


class WorkingPoint(Record):
    """Where the metric `efficiency` was measured."""

    rate: float
    signals: list[list[int]]  # the class indices of the signal, for each cut
    background_events: Measured  # the effective number that pass


class ClassDetails(Record):
    confusion: list[list[Measured]]  # summed event weights, by true and by predicted class
    roc: dict[str, RocCurve]  # by class index, against the rest
    rejection: Measured = math.nan
    rejection_is_limit: bool = False  # set only where the rejection is the search metric
    working_point: WorkingPoint | None = None  # set only with search.rate
