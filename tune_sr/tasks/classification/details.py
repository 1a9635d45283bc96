"""What is kept of a classifier's predictions, for the report."""

from tune_sr.support.json_values import Measured, Record


class RocCurve(Record):
    false: list[float]  # the rates of false and of true positives
    true: list[float]
    auc: Measured


class ClassDetails(Record):
    confusion: list[list[int]]  # events, by true and by predicted class
    roc: dict[str, RocCurve]  # by class index, against the rest
