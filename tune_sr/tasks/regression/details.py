"""What is kept of a regressor's predictions, for the tables and the report."""

from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Measured, Record

METRICS = ("mae", "rmse", "relative_error", "response", "resolution")


class Bin(Record):
    """Events of similar true values."""

    truth: Measured  # their mean
    mean: Measured  # of prediction / truth; of prediction − truth, if the target is not relative
    spread: Measured
    events: Measured  # as many unweighted ones as they are worth


class TargetDetails(Record):
    metrics: Metrics
    is_relative: bool  # whether all true values are positive, so that ratios mean something
    bins: list[Bin]


class RegressionDetails(Record):
    targets: dict[str, TargetDetails]
