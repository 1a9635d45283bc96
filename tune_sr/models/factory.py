"""Build a run's models, built-in or the user's own. That needs none of its events."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from tune_sr.compression.state import CompressedModel, ModelState
from tune_sr.data.events import Images
from tune_sr.errors import InputError
from tune_sr.models.settings import BuiltIns, ModelContext, ModelSettings, model_settings
from tune_sr.spec.space import draws
from tune_sr.spec.usercode import Code
from tune_sr.support.generators import seeded
from tune_sr.support.json_values import Json

_MODELS_TRIED = 12


@dataclass(frozen=True)
class ModelFactory:
    built_ins: BuiltIns
    context: ModelContext
    code: Code

    def example(self, events: int = 2) -> Images:
        """An input of the right shape, with every cell lit."""
        summary = self.context.summary
        cells = torch.ones(events, summary.inputs.size, dtype=getattr(torch, summary.input_dtype))
        return summary.inputs.shaped(cells)

    def build(self, values: Json, seed: int = 0) -> nn.Module:
        """A model with fresh weights. `values` is a drawn `model` section."""
        settings = model_settings(self.built_ins, values)
        if isinstance(settings, ModelSettings):
            with seeded(seed):
                return settings.build(self.context)
        make = self.code(settings.name)
        with seeded(seed):
            model = make(**settings.model_extra or {})
            if not isinstance(model, nn.Module):
                raise InputError(
                    f"{settings.name} returned {type(model).__name__}. It must return an nn.Module."
                )
            if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
                self.try_out(model)
        return model

    @torch.no_grad()
    def try_out(self, model: nn.Module) -> None:
        """Run it once, and leave it in eval mode."""
        model.eval()(self.example())

    def some(self, section: Json) -> Iterator[nn.Module]:
        """Models from the middle and the corners of a `model` section."""
        for draw in itertools.islice(draws(section, ("model",)), _MODELS_TRIED):
            try:
                yield self.build(draw.values)
            except Exception:  # a trial that draws these values will record the error
                continue

    def restore(self, values: Json, state: ModelState) -> CompressedModel:
        """A trained model, in eval mode."""
        compressed = CompressedModel.restore(self.build(values), state)
        for module in compressed.model.eval().modules():
            # The older weight_norm keeps a computed weight, with its graph, which could not be copied.
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor):
                    vars(module)[name] = value.detach()
        return compressed
