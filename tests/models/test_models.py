from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import FORMS, blobs, problem_of, prune, search_serially, showers, splits_of

from tune_sr.data.loading import batches
from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.events import flatten
from tune_sr.models.losses import CellLoss
from tune_sr.tasks.super_resolution.scoring import ImagesWithLoss


def nested(folder, block, shape=(4, 6, 12), **data):
    """Sparse random events. The targets are slightly off, also where the inputs are empty."""
    generator = np.random.default_rng(0)
    fine = generator.exponential(5, (20, *shape)) * (generator.random((20, *shape)) < 0.1)
    fine[3] = 0
    sizes = [n for length, size in zip(shape, block, strict=True) for n in (length // size, size)]
    coarse = fine.reshape(20, *sizes).sum((2, 4, 6))
    np.savez(folder / "x.npz", coarse=coarse, fine=fine + 0.01 * (generator.random(fine.shape) < 0.02))
    return problem_of(
        showers(data={"inputs": str(folder / "x.npz"), "targets": str(folder / "x.npz")} | data)
    )


def every_cell(model, images, periodic=()):
    """`shares` written out plainly: every coarse cell, its neighbours cut from padded images."""
    layers, output = model.coarse.images(flatten(images)), []
    depth = len(model.fine.layers) // len(layers)
    for n, layer in enumerate(layers):
        if f"L{n + 1}" not in model.heads:
            output.append(layer.flatten(1))
            continue
        head, (rows, columns), seen = model.heads[f"L{n + 1}"], layer.shape[1:], []
        for other in layers[max(0, n - 2) : n + 3]:
            down, across = (
                max(1, theirs // ours) for theirs, ours in zip(other.shape[1:], (rows, columns), strict=True)
            )
            wrapped = torch.cat([other[:, -down:], other, other[:, :down]], 1)
            padded = wrapped if periodic else torch.nn.functional.pad(other, (0, 0, down, down))
            windows = (
                torch.nn.functional.pad(padded, (across, across))
                .unfold(1, 3 * down, down)
                .unfold(2, 3 * across, across)
                .flatten(3)
            )
            windows = windows.repeat_interleave(rows // windows.shape[1], 1).repeat_interleave(
                columns // windows.shape[2], 2
            )
            seen.append(windows[..., [0, 1, 2, 3, 5, 6, 7, 8]] if other is layer else windows)
        near, own = torch.cat(seen, 3), layer[..., None].clamp(min=1e-30)
        features = torch.cat(
            [2 * (near / (near + own)).sqrt(), (own.log() - head.log_mean) / head.log_std - 1], 3
        )
        fine_rows, fine_columns = model.fine.layers[n * depth]
        cells = (head.net(features).softmax(3) * layer[..., None]).unflatten(
            3, (depth, fine_rows // rows, fine_columns // columns)
        )
        output.append(cells.permute(0, 3, 1, 4, 2, 5).flatten(1))
    return torch.cat(output, 1)


def assert_same_with_gradients(model, first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-6)
    gradients = [
        torch.autograd.grad(loss, list(model.parameters()), allow_unused=True) for loss in (first, second)
    ]
    largest = max(float(gradient.abs().max()) for gradient in gradients[1])
    assert largest > 0
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4 * largest)


@pytest.mark.parametrize("block", [None, (1, 2, 2), (2, 3, 1), (4, 1, 4), (1, 6, 12)])
@pytest.mark.parametrize("periodic", [[], ["rows"]])
def test_lit_cells_equal_every_cell_with_gradients(tmp_path, block, periodic):
    problem = (
        nested(tmp_path, block, periodic=periodic)
        if block
        else problem_of(showers(data={"periodic": periodic}))
    )
    model, part, positions = (
        problem.models.build({"name": "shares", "width": 8}),
        problem.open_splits().train,
        np.arange(5),
    )
    inputs, truth = part.take(positions)
    plain = every_cell(model, inputs, periodic)
    torch.testing.assert_close(flatten(model(inputs)), plain, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(plain.sum(1), flatten(inputs).sum(1))
    lit = model.fast_path(CellLoss("mse"), Loader())
    assert_same_with_gradients(
        model, lit(lit.batch(part, positions))[0], (plain - flatten(truth)).square().mean()
    )


@pytest.mark.parametrize("loss", ["l1", "mse", "huber"])
@pytest.mark.parametrize("flip", range(4))
@pytest.mark.parametrize(("resident", "activation"), [(True, "relu"), (False, "silu")])
def test_the_fast_path_equals_whole_images(tmp_path, monkeypatch, loss, flip, resident, activation):
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 2**30 * resident)
    for problem in (nested(tmp_path, (2, 3, 2)), problem_of(showers())):
        model, part, positions = (
            problem.models.build({"name": "shares", "width": 8, "activation": activation}),
            problem.open_splits().train,
            np.array([7, 0, 2, 3]),
        )
        lit, whole = (
            model.fast_path(CellLoss(loss), Loader()),
            ImagesWithLoss(model, Loader(), None, CellLoss(loss)),
        )
        prepared = [one.batch(part, positions, flip) for one in (lit, whole)]
        assert_same_with_gradients(model, lit(prepared[0])[0], whole(prepared[1])[0])
        with torch.no_grad():
            for name, values in whole.per_event(prepared[1]).items():
                np.testing.assert_allclose(lit.per_event(prepared[0])[name], values, rtol=1e-4)


def test_errors_in_a_copied_layer_count(tmp_path):
    fine = np.random.default_rng(0).random((12, 2, 4, 4)).astype(np.float32)
    copied = fine[:, 1].copy()
    copied[:, 0, 0], fine[:, 1, 1, 1] = 0, 0
    fine[:, 0] *= 1000
    np.savez(tmp_path / "lr.npz", E_L1=fine[:, 0].reshape(12, 2, 2, 2, 2).sum((2, 4)), E_L2=copied)
    np.save(tmp_path / "hr.npy", fine)
    problem = problem_of(
        showers(data={"inputs": str(tmp_path / "lr.npz"), "targets": str(tmp_path / "hr.npy")})
    )
    exact = replace(problem.summary, fitted={})  # Without its calibration, the second layer is copied.
    batch = (
        replace(problem, summary=exact)
        .models.build({"name": "shares"})
        .fast_path(CellLoss("l1"), Loader())
        .batch(problem.open_splits().train, np.array([0]))
    )
    event = problem.open_splits().train.indices[0]
    assert batch.tables[-1].flatten().tolist() == [-fine[event, 1, 0, 0], copied[event, 1, 1]]


@pytest.mark.parametrize("name", ["shares", "cnn"])
def test_an_empty_event_gives_zeros(name):
    problem = problem_of(showers())
    output = problem.models.build({"name": name})([0 * layer for layer in problem.models.example(1)])
    assert output.shape == (1, 6, 64, 64)
    assert not output.any()


@pytest.mark.parametrize("name", ["shares", "cnn"])
def test_a_periodic_axis_has_no_edge(tmp_path, name):
    problem = nested(tmp_path, (2, 2, 3), periodic=["rows"])
    model, (inputs, _) = problem.models.build({"name": name}), problem.open_splits().train.take(np.arange(4))
    torch.testing.assert_close(model(inputs.roll(1, 2)), model(inputs).roll(2, 2))


@pytest.mark.parametrize(("keep", "sparse_layers"), [(40, 3), (1500, 2), (12000, 0)])
@pytest.mark.parametrize("events", [1, 9])
def test_sparse_products_change_no_output_or_gradient(tmp_path, keep, sparse_layers, events):
    problem = problem_of(blobs(tmp_path))
    network = prune(problem.models.build({"name": "mlp"}), keep, problem.models.example())
    model, (inputs, _) = network.model.train(), problem.open_splits().train.take(np.arange(events))
    whole = model(inputs).square().sum()
    model.use_masks(network.masks)
    assert len(model._patterns) == sparse_layers
    skipped = model(inputs).square().sum()
    torch.testing.assert_close(skipped, whole)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (whole, skipped)]
    for (name, _), *pair in zip(model.named_parameters(), *gradients, strict=True):
        torch.testing.assert_close(*(gradient * network.masks.get(name, 1) for gradient in pair))


def test_a_trained_perceptron_centres_each_cell_on_the_training_events(tmp_path):
    space = blobs(tmp_path, pruning={"sparsity": [0.5], "trials": 1})
    results, parts = search_serially(space, tmp_path / "run"), splits_of(space)
    inputs, _ = parts.train.take(np.arange(len(parts.train)))
    for number in (0, 1):
        model = results.model(number)
        torch.testing.assert_close(model.centre, model.standardise(flatten(inputs)).mean(0))
    assert model.centre.abs().max() > 0.3
    fitted = model.centre.clone()
    model.fit(parts.test)
    assert torch.equal(model.centre, fitted)


def test_dropout_falls_with_the_root_of_the_weights_kept(tmp_path):
    model = problem_of(blobs(tmp_path)).models.build({"name": "mlp", "widths": [4], "dropout": 0.4})
    masks = {"net.0.weight": (torch.arange(144) < 36).view(4, 36)}
    for _ in range(2):  # gradual pruning calls it again and again
        model.use_masks(masks)
    assert model.net[2].p == pytest.approx(0.2)


def test_flips_mirror_the_last_two_axes():
    images = torch.arange(8.0).view(1, 2, 2, 2)
    assert mirrored(images, 1)[0, 0].tolist() == [[2, 3], [0, 1]]
    assert mirrored([images], 2)[0][0, 0].tolist() == [[1, 0], [3, 2]]


def test_the_default_model_follows_the_data():
    assert problem_of(showers()).settings.model["name"] == "shares"
    assert (
        problem_of(showers(data={"inputs": str(FORMS / "noisy_lr.root")})).settings.model["name"] == "shares"
    )
    assert (
        problem_of(showers(data={"inputs": str(FORMS / "upsampled_lr.root")})).settings.model["name"] == "cnn"
    )
