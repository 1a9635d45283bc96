"""Round the values that a model sums over its particles.

No layer reads them, so they would keep all the bits of the sums that made them, and each of the many adders
would be that wide.
"""

from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from tune_sr.compression.fixed_point.calibration import outputs_of
from tune_sr.compression.fixed_point.sites import Site, Summands
from tune_sr.data.loading.events import Images
from tune_sr.support.nested import tensors_in


def find_summands(model: nn.Module, events: Images) -> list[Site]:
    """Return a site for each `Summands` that the model calls. The model must be in eval mode."""
    rows: dict[str, int] = {}

    def count(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows[name] = rows.get(name, 0) + inputs[0].shape[:-1].numel()

    modules = {name: one for name, one in model.named_modules() if isinstance(one, Summands)}
    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(partial(count, name)))
        if modules:
            outputs_of(model, events)
    size = len(next(tensors_in(events)))
    return [Site(name, is_first=False, positions=count / size) for name, count in rows.items()]
