"""Build a run's models, built-in or the user's own, without reading its events."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from tune_sr.compression.fixed_point.attention import avoid_nested_tensors
from tune_sr.compression.parts import mark_eval_modes, mark_frozen, mark_training_only
from tune_sr.compression.state import BUILD_SEED, CompressedModel, ModelState
from tune_sr.data.loading.calling import Calling, call, candidates, typed
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.loading.outputs import first_output
from tune_sr.errors import InputError
from tune_sr.models.settings import BuiltIns, ModelContext, ModelSettings, UserModelSettings, model_settings
from tune_sr.models.training_only import training_only
from tune_sr.spec.base import is_built_module
from tune_sr.spec.space import draws
from tune_sr.spec.usercode import Code, with_objects
from tune_sr.support.generators import seeded
from tune_sr.support.json_values import Json

_MODELS_TRIED = 12


def some_draws(section: Json) -> list[Json]:
    """Return sample values of a `model` section: the middle, each non-numeric option, and some extremes."""
    drawn = [draw.values for draw in draws(section, ("model",))]
    kinds: dict[str, Json] = {}
    for values in drawn:
        kinds.setdefault(re.sub(r"(?<=[ \[])-?\d[\d.e+-]*", "", repr(values)), values)
    corners = [values for values in drawn if not any(values is kind for kind in kinds.values())]
    return [*kinds.values(), *corners[: max(0, _MODELS_TRIED - len(kinds))]]


@dataclass(frozen=True)
class ModelFactory:
    built_ins: BuiltIns
    context: ModelContext
    code: Code
    # What the task does to every model that is built, such as scaling its outputs.
    finish: Callable[[nn.Module], object] | None = None

    def example(self, events: int = 2) -> Images:
        """Return a batch of inputs of the right shape, in which every cell is nonzero."""
        summary = self.context.summary
        return typed(summary, torch.ones(events, summary.inputs.size))

    def build(self, values: Json, seed: int = 0) -> nn.Module:
        """Return a model with fresh weights. `values` is a drawn `model` section."""
        model = self.construct(values, seed)
        if BUILD_SEED in vars(model):
            with suppress(Exception):  # a model that raises is for its trials to report
                names = training_only(model, self.example)
                mark_training_only(model, {id(model.get_parameter(name)) for name in names})
        return model

    def construct(self, values: Json, seed: int = 0) -> nn.Module:
        """Build a model, but skip the search for the parts that only training uses."""
        settings = model_settings(self.built_ins, values)
        if isinstance(settings, ModelSettings):
            with seeded(seed):
                model: nn.Module = settings.build(self.context)
        else:
            model = self._users(settings, seed)
        if self.finish:
            self.finish(model)
        return model

    def reinitialised(self, values: Json, seed: int) -> nn.Module:
        """Return a model with new random weights, even if the user gave a module that is already built."""
        model = self.build(values, seed)
        if is_built_module(values.get("name")):
            with seeded(seed):
                for layer in model.modules():
                    getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", lambda: None))()
        return model

    def _users(self, settings: UserModelSettings, seed: int) -> nn.Module:
        make = self.code(settings.name)
        arguments = with_objects(settings.model_extra or {}, self.code)
        with seeded(seed):
            model = copy.deepcopy(make) if isinstance(make, nn.Module) else make(**arguments)
            if not isinstance(model, nn.Module):
                raise InputError(
                    f"{settings.name} returned {type(model).__name__}. It must return an nn.Module."
                )
            vars(model)[BUILD_SEED] = seed
            mark_eval_modes(model)
            avoid_nested_tensors(model)
            mark_frozen(model)
            with seeded(seed):
                self._attach_calling(model)
            if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
                self.try_out(model)
        return model

    def _attach_calling(self, model: nn.Module) -> None:
        """Choose the first calling convention that gives outputs of the right size.

        If none does, the first is used, and the model's trials report the error.
        """
        ways = candidates(self.context.summary.inputs, model)
        if [way.form for way in ways] == ["joined"] and len(ways[0].layout.names) == 1:
            return
        # The batch size differs from every axis length, so that a model cannot confuse the axes.
        lengths = {len(ways[0].layout.names), *itertools.chain(*ways[0].layout.shapes)}
        events = next(count for count in itertools.count(2) if count not in lengths)
        fitting = [way for way in ways if way.binds_to(model, self.example(events))] or ways
        chosen = fitting[0]
        if len(fitting) > 1:
            chosen = next((way for way in fitting if self._serves(model, way, events)), chosen)
        chosen.attach(model)

    @torch.no_grad()
    def _serves(self, model: nn.Module, way: Calling, events: int) -> bool:
        try:
            args, kwargs = way.arguments(self.example(events))
            whole = copy.deepcopy(model).eval()(*args, **kwargs)
            readings = (flatten(first_output(whole, is_layered=flag)).shape for flag in (False, True))
            return any(shape in ((events, 1), (events, self.context.outputs)) for shape in readings)
        except Exception:  # whatever the model's code raises about types and shapes
            return False

    @torch.no_grad()
    def try_out(self, model: nn.Module) -> None:
        """Run the model once, and leave it in eval mode."""
        call(model.eval(), self.example())

    def some(self, section: Json, most: int | None = None) -> Iterator[nn.Module]:
        """Yield the models of `some_draws`, or of the first `most` draws, skipping those that fail."""
        for values in some_draws(section)[:most]:
            with suppress(Exception):  # a trial that draws these values will record the error
                yield self.build(values)

    def restore(self, values: Json, state: ModelState) -> CompressedModel:
        """Rebuild a trained model from its state, in eval mode."""
        compressed = CompressedModel.restore(self.build(values, state.seed or 0), state)
        for module in compressed.model.eval().modules():
            # torch's older weight_norm keeps a computed weight with its graph, which deepcopy refuses.
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor):
                    vars(module)[name] = value.detach()
        return compressed
