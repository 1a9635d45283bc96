"""What every part of a search needs at hand: the settings, the data, the user's code, and models."""

import functools
import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import nn

from tune_sr import usercode
from tune_sr.data import cache
from tune_sr.data.events import DatasetEvents, Events, FileEvents, Images, Part, split
from tune_sr.data.facts import Facts
from tune_sr.data.pairs import Pair
from tune_sr.data.survey import split_digest
from tune_sr.errors import InputError, SearchError
from tune_sr.models import built_in
from tune_sr.pruning.state import Network
from tune_sr.pruning.weights import prunable, size
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import model_settings
from tune_sr.spec.trial import UserModelSettings
from tune_sr.store.records import Checkpoint
from tune_sr.store.run import Run


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and leave the caller's streams as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_everything(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@dataclass
class Code:
    """The user's code by name. It runs from where it was written if unchanged, else from a copy."""

    bundles: dict[str, usercode.Bundle]
    run: Run | None = None

    def __getitem__(self, name: str) -> Callable[..., Any]:
        bundle = self.bundles[name]
        root = Path(bundle.root) if bundle.root else None
        if root and self.run and not bundle.is_at(root):
            root = cache.cache_root() / f"code-{bundle.digest}"
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{root}.lock"):
                if not bundle.is_at(root):
                    self.run.fetch_code(bundle.digest, bundle.files, root)
        return usercode.load(name, bundle, root)


def open_samples(settings: Settings, pairs: dict[str, Pair], code: Code) -> dict[str, Events]:
    samples: dict[str, Events] = {}
    for name, sample in settings.data.samples().items():
        if own := sample.dataset:
            make = code[own.name]
            with seeded(settings.seed):  # a Dataset that draws its events must be the same in every process
                samples[name] = DatasetEvents(make(**own.model_extra or {}), own.name, settings.data)
        else:
            samples[name] = FileEvents(pairs[name])
    return samples


@dataclass
class Problem:
    settings: Settings
    facts: Facts
    code: Code
    caches: dict[str, tuple[str, str]] = field(default_factory=dict)  # cache keys of each sample's two sides

    @classmethod
    def of_run(cls, run: Run, header: dict[str, Any]) -> "Problem":
        """Enough to rebuild the run's models, without its data."""
        bundles = {name: usercode.Bundle(**values) for name, values in header["code"].items()}
        return cls(
            Settings.model_validate(header["space"]), Facts.from_json(header["facts"]), Code(bundles, run)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "parts"}

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        def side(key: str) -> cache.Cached:
            run = self.code.run
            return cache.ensure(key, functools.partial(run.fetch_staged, key)) if run else cache.Cached(key)

        pairs = {name: Pair(*map(side, keys)) for name, keys in self.caches.items()}
        parts = split(open_samples(self.settings, pairs, self.code), self.settings.data, self.settings.seed)
        if split_digest(parts) != self.facts.split_digest:
            raise InputError(
                "the events or their split differ from those that the run started with. "
                "Restore the data and NumPy's version on every node, or choose another --out."
            )
        return parts

    def example(self, events: int = 2) -> Images:
        """An input of the right shape, with every cell lit."""
        return self.facts.inputs.shaped(
            torch.ones(events, self.facts.inputs.size, dtype=getattr(torch, self.facts.input_dtype))
        )

    def build(self, values: dict[str, Any], seed: int = 0) -> nn.Module:
        """A model with fresh weights."""
        settings = model_settings(self.settings.task, values)
        if not isinstance(settings, UserModelSettings):
            with seeded(seed):
                return built_in(settings, self.facts, self.settings.data.periodic)
        make = self.code[settings.name]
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

    def dense_weights(self, values: dict[str, Any]) -> int:
        """The prunable weights of the unpruned model: what a sparsity is a fraction of."""
        return size(prunable(self.build(values), self.settings.pruning.exclude).values())

    def restore(self, values: dict[str, Any], state: dict[str, Any]) -> Network:
        network = Network.restore(self.build(values), state)
        for module in network.model.eval().modules():
            # The older weight_norm keeps a computed weight, with its graph, which could not be copied.
            computed = {
                name: value for name, value in vars(module).items() if isinstance(value, torch.Tensor)
            }
            vars(module).update({name: value.detach() for name, value in computed.items()})
        return network

    def load(self, values: dict[str, Any], checkpoint: Checkpoint) -> Network:
        return self.restore(values, self.state(checkpoint))

    def state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        assert self.code.run is not None
        content = self.code.run.read_checkpoint(checkpoint)
        if content is None:
            raise SearchError(
                f"{self.code.run.location}/{checkpoint.file} is missing or damaged. "
                "Run the search command again: it trains that trial anew."
            )
        return from_bytes(content)


def to_bytes(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def from_bytes(content: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
