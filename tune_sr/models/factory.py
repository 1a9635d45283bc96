"""Build a run's models, built-in or the user's own. That needs none of its events."""

from dataclasses import dataclass

import torch
from torch import nn

from tune_sr.compression.state import CompressedModel, ModelState
from tune_sr.data.events import Images
from tune_sr.errors import InputError
from tune_sr.models.settings import BuiltIns, ModelContext, ModelSettings, model_settings
from tune_sr.spec.usercode import Code
from tune_sr.support.generators import seeded
from tune_sr.support.json_values import Json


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
                with torch.no_grad():
                    model.eval()(self.example())
        return model

    def restore(self, values: Json, state: ModelState) -> CompressedModel:
        """A trained model, in eval mode."""
        compressed = CompressedModel.restore(self.build(values), state)
        for module in compressed.model.eval().modules():
            # The older weight_norm keeps a computed weight, with its graph, which could not be copied.
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor):
                    vars(module)[name] = value.detach()
        return compressed
