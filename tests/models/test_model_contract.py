"""What every built-in model must do, in every task that offers it."""

import copy

import numpy as np
import pytest
import torch
from contracts import MODELS, space_for
from helpers import problem_of, prune, showers
from torch import nn

from tune_sr.compression.layers import transform_weight
from tune_sr.compression.masks import Masking
from tune_sr.compression.weights import LAYERS, matrices, nonzero, prunable, size
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import each, flatten
from tune_sr.export.branches import BranchModel
from tune_sr.graph.capture import capture_any_batch
from tune_sr.graph.passes import simplify
from tune_sr.models.network import fit, noise_size
from tune_sr.spec.training import Training


class Case:
    def __init__(self, space, name):
        self.problem = problem_of(space | {"model": {"name": name}})
        self.kind, self.models = self.problem.task.models[name], self.problem.models
        self.train = self.problem.open_splits().train
        self.inputs = self.train.take(np.arange(6))[0]

    def build(self, seed=0, width=40, **values):
        model = self.models.build(self.kind(**values).narrowed(width).model_dump(), seed).eval()
        fit(model, self.train)
        return model

    def outputs(self, model, events=slice(None), factor=1):
        """A sampler gets the same random numbers each time."""
        noise = torch.rand(6, noise_size(model), generator=torch.Generator().manual_seed(0))
        inputs = each(self.inputs, lambda part: part[events] if factor == 1 else factor * part[events])
        return model(inputs, noise[events]) if noise_size(model) else model(inputs)

    def assert_simplifies(self, model, like):
        """Return the weights of the model's simplified graph, which must compute what `like` does."""
        own, other = (BranchModel(one, self.problem.task, self.problem.summary) for one in (model, like))
        branches = list(map(torch.tensor, own.branches(flatten(self.inputs).numpy())))
        graph = simplify(capture_any_batch(own, branches))
        torch.testing.assert_close(graph.run(branches), list(other(*branches)), rtol=1e-4, atol=1e-5)
        return size({str(layer["weight"].value): layer["weight"].value for layer in graph.layers()}.values())

    def pruned(self, keep, **settings):
        return prune(self.build(), keep, self.models.example(), **settings)

    def training_loss(self, model):
        """As a training step computes it, by whatever fast path the model has."""
        trainee = self.problem.scorer.trainee(model, Training(), Loader()).train()
        for norm in (one for one in model.modules() if isinstance(one, nn.BatchNorm1d)):
            norm.eval()  # a batch's own statistics would give another loss
        return trainee(trainee.batch(self.train, np.arange(6))).loss

    def plain_loss(self, model):
        """Through the layers' own `forward`."""
        evaluator = self.problem.scorer.thorough_evaluator(model, Training(), Loader()).eval()
        return evaluator(evaluator.batch(self.train, np.arange(6))).loss


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def case(request, tmp_path_factory):
    task, name = request.param
    return Case(space_for(tmp_path_factory.mktemp(name), task), name)


def layers(model):
    return [module for module in model.modules() if isinstance(module, LAYERS)]


def test_it_declares_its_name_and_follows_from_its_seed(case):
    assert case.problem.task.models[case.kind().name] is case.kind
    assert case.kind.objection(case.problem.summary) is None
    first, again, other = (case.outputs(case.build(seed)) for seed in (1, 1, 2))
    assert flatten(first).shape == (6, case.models.context.outputs)
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_events_do_not_affect_each_other_and_inputs_are_left_alone(case):
    model, before = case.build(), case.inputs.clone()
    alone = torch.cat([case.outputs(model, slice(n, n + 1)) for n in range(6)])
    torch.testing.assert_close(alone, case.outputs(model))
    assert torch.equal(case.inputs, before)
    assert case.outputs(model, factor=0).isfinite().all()


def test_it_can_be_narrowed(case):
    counts = [size(matrices(case.build(width=width)).values()) for width in (1, 8, 40)]
    assert counts == sorted(set(counts))
    assert case.kind().narrowed(8).widest == 8


@pytest.mark.parametrize("structured", [False, True])
def test_it_is_pruned_and_restored(case, structured):
    keep = size(prunable(case.build()).values()) // 3
    compressed = case.pruned(keep, structured=structured)
    assert 0.6 * keep < nonzero(prunable(compressed.model).values()) <= keep
    values = case.kind().narrowed(40).model_dump()
    restored = case.models.restore(values, compressed.state()).model
    assert torch.equal(case.outputs(restored), case.outputs(compressed.model))
    assert case.training_loss(restored).isfinite()


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("keep", [20, 150])
def test_its_graph_loses_the_dead_units_and_keeps_the_outputs(case, activation, keep):
    cases = [case]
    if case.problem.task.roles.two_grids:  # also on layers of different sizes, one of them copied
        cases.append(Case(showers(), case.kind().name))
    for one in cases:
        model = prune(one.build(width=128, activation=activation), keep, one.models.example()).model
        assert one.assert_simplifies(model, model) < 0.7 * size(matrices(model).values())


def rounded(weight):
    """To quarters, with the gradient passed straight through."""
    return weight + (torch.round(4 * weight) / 4 - weight).detach()


def test_it_trains_on_the_weights_that_compression_gives_it(case):
    compressed = case.pruned(size(prunable(case.build()).values()) // 10)
    model, baked = compressed.model, copy.deepcopy(compressed.model)
    Masking(compressed, loop=None)
    in_float, keys = case.training_loss(model), list(model.state_dict())
    for layer, twin in zip(layers(model), layers(baked), strict=True):
        transform_weight(layer, rounded)
        twin.weight = nn.Parameter(rounded(twin.weight))
    expected = case.plain_loss(baked)
    assert not torch.isclose(expected, in_float)
    wanted = torch.autograd.grad(expected, list(baked.parameters()))
    for loss_of in (case.training_loss, case.plain_loss):
        loss = loss_of(model)
        torch.testing.assert_close(loss, expected)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for (name, _), *pair in zip(model.named_parameters(), gradients, wanted, strict=True):
            torch.testing.assert_close(*(gradient * compressed.masks.get(name, 1) for gradient in pair))
    case.assert_simplifies(model, baked)
    assert list(model.state_dict()) == keys


def test_no_fast_path_skips_a_hook_on_a_layer(case):
    compressed = case.pruned(size(prunable(case.build()).values()) // 10)
    model = compressed.model
    Masking(compressed, loop=None)
    without = case.training_loss(model)
    for layer in layers(model):
        layer.register_forward_hook(lambda layer, inputs, output: rounded(output))
    torch.testing.assert_close(case.training_loss(model), case.plain_loss(model))
    assert not torch.isclose(case.training_loss(model), without)
