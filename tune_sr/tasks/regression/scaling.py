"""Scale the targets, so that the network learns numbers near 1 and the model returns physical units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from tune_sr.compression.layers import OutputHook
from tune_sr.data.loading.outputs import first_output, with_first_output
from tune_sr.data.splitting.splits import Splits
from tune_sr.data.statistics.marked_targets import refuse_marked_targets, split_targets
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError
from tune_sr.models.losses import mean_of
from tune_sr.spec.base import is_built_module, is_code
from tune_sr.spec.distributions import values_at
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import search_tree

MOST_TARGETS = 100
_FITTED_ON = 20_000  # training events
_RELATIVE = ("relative_error", "response", "resolution")


@dataclass(frozen=True)
class Scaling(OutputHook):
    """A forward hook that converts the first output to physical units. Without `mean`, it does nothing."""

    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    is_log: bool = False

    @classmethod
    def of(cls, summary: DataSummary) -> "Scaling":
        fitted = summary.fitted
        if "target_mean" not in fitted:
            return cls()
        is_log = bool(fitted["target_is_log"][0])
        return cls(tuple(fitted["target_mean"]), tuple(fitted["target_spread"]), is_log)

    def attach(self, model: nn.Module) -> None:
        if self.mean:
            model.register_forward_hook(self)

    def __call__(self, model: nn.Module, inputs: object, output: Any) -> Any:
        return with_first_output(output, self._physical(first_output(output)))

    def _physical(self, output: Any) -> Any:
        if not isinstance(output, Tensor) or output.numel() % len(self.mean):
            return output  # the loss will report the wrong shape
        rows = output.reshape(-1, len(self.mean)).float()
        rows = rows * rows.new_tensor(self.spread) + rows.new_tensor(self.mean)
        return (rows.exp() if self.is_log else rows).reshape_as(output)

    def scaled(self, values: Tensor) -> Tensor:
        """Convert (events, targets) from physical units to the scale on which the network learns."""
        if not self.mean:
            return values
        values = values.log() if self.is_log else values
        return (values - values.new_tensor(self.mean)) / values.new_tensor(self.spread)


def _is_trained(settings: Settings) -> bool:
    """Return whether the user's model is pretrained, so that it already outputs physical units."""
    values, weights = values_at(search_tree(settings, 0), {}), settings.search.initial_weights
    name = values["model"].get("name") if isinstance(values["model"], dict) else values["model"]
    is_given = bool(weights and not weights.skip) or values["training"].get("epochs") == 0
    return is_code(name) and (is_given or is_built_module(name))


def fit_scaling(splits: Splits, settings: Settings, metric: str) -> dict[str, list[float]]:
    layout = splits.train.events.layouts[1]
    if layout.size > MOST_TARGETS:
        raise InputError(
            f"the targets {layout} are over {MOST_TARGETS} numbers. For images, use super-resolution."
        )
    refuse_marked_targets(splits, "numbers")
    weights = splits.train.all_weights()
    fitted = {
        "baseline": [mean_of(column.astype(np.float64), weights) for column in split_targets(splits.train).T]
    }
    targets = split_targets(splits.train.sample(_FITTED_ON)).astype(np.float64)
    kind, initial = settings.data.target_scaling, settings.search.initial_weights
    is_for_firmware = settings.quantization is not None and (initial is None or bool(initial.skip))
    if kind == "auto" and _is_trained(settings):
        kind = "none"
    if kind == "log" or (kind == "auto" and metric in _RELATIVE and not is_for_firmware):
        is_positive = all((split_targets(split) > 0).all() for split in splits if len(split))
        if kind == "log" and not is_positive:
            raise InputError(
                "data.target_scaling: log needs targets above zero. Use standard, or add data.cut."
            )
        kind = "log" if is_positive else "standard"
    if kind == "none":
        return fitted
    targets = np.log(targets) if kind == "log" else targets
    spreads = [float(spread) or 1.0 for spread in targets.std(0)]
    means = targets.mean(0)
    if is_for_firmware:  # a fixed-point layer can then undo the scaling exactly
        spreads = np.exp2(np.log2(spreads).round()).tolist()
        means = (means / spreads * 8).round() / 8 * spreads
    return fitted | {
        "target_mean": means.tolist(),
        "target_spread": spreads,
        "target_is_log": [float(kind == "log")],
    }
