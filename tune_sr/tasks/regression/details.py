"""The stored summary of a regressor's predictions, for the tables and the report."""

from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Measured, Record

METRICS = ("mae", "rmse", "relative_error", "response", "resolution")


class ResponseBin(Record):
    """A bin of events with similar true values."""

    truth: Measured  # the mean true value
    mean: Measured  # of prediction / truth; of prediction − truth, if the target is not relative
    spread: Measured
    events: Measured  # the effective number of events


class TargetDetails(Record):
    metrics: Metrics
    is_relative: bool  # whether all true values are positive, so that ratios mean something
    bins: list[ResponseBin]


class RegressionDetails(Record):
    targets: dict[str, TargetDetails]
