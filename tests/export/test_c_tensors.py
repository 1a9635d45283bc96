"""The C export of networks for particles and for images."""

import ctypes
import platform
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from c_programs import STRICT, needs, outputs_of, random_inputs, sources_for, sparsified
from physics_models import IMAGES, PARTICLES, SETS, Applied
from random_networks import random_image_network, random_network
from torch import nn
from torch.nn import functional

from tune_sr.export.targets.c.library import build

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")
# The models take turns with the widths of the vectors.
FLAGS = ["-march=native", "-march=native -mno-avx512f", "-U__SSE2__"]


@pytest.fixture(autouse=True)
def _seeded():
    needs("gcc")
    torch.manual_seed(0)


def padded(counts, length=PARTICLES):
    particles = np.random.default_rng(0).normal(0, 1, (len(counts), length, 4)).astype(np.float32)
    return particles * (np.arange(length) < np.array(counts)[:, None])[..., None] + np.float32(0)


def quickly_built(sources, number=0):
    flags = FLAGS[number % len(FLAGS)] if platform.machine() == "x86_64" else ""
    return build(sources, ("gcc",), ["-Og", *flags.split(), *STRICT])


def assert_equal(library, model, inputs):
    for found, wanted in zip(library([inputs]), outputs_of(model, [inputs]), strict=True):
        size = np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5 * max(size, 0.1))


@pytest.mark.parametrize(("number", "name"), list(enumerate(SETS)))
def test_networks_for_particles_with_any_number_of_them(number, name):
    model, events = sparsified(SETS[name](), 0.7), padded([*range(1, PARTICLES + 1), 9, PARTICLES])
    events[-2, -1], events[-1, 3:6] = 1, 0  # The padding need not be at the end.
    assert_equal(quickly_built(sources_for(model, events.shape[1:]), number), model, events)


@pytest.mark.parametrize(("number", "name"), list(enumerate(IMAGES)))
def test_networks_for_images(number, name):
    model, (images,) = (
        sparsified(IMAGES[name](), 0.3 if number == 0 else 0.8),
        random_inputs([(3, 10, 12)], 3),
    )
    images[1, :, 4:] = 0
    assert_equal(quickly_built(sources_for(model, images.shape[1:]), number), model, images)


def assorted(x):
    a, b = x[:, 0], x[:, 1]
    whole = (4 * a).long()
    return (
        *(a.floor(), a.ceil(), a.trunc(), a.round(), whole % 3, whole // 3, a.fmod(0.7), a.erf(), a.tan()),
        *(
            a.sin(),
            a.atan2(b),
            a.tanh().asin(),
            a.sinh(),
            a.cosh(),
            a.tanh().mul(0.9).atanh(),
            a**3,
            a**-2,
            2**a,
        ),
        *(
            a.abs() ** 0.3,
            a.abs().log2(),
            a.log().nan_to_num(7),
            a.clamp(b - 1, b),
            a.minimum(b),
            3 / a,
            a / b,
        ),
        *(
            (a > b) ^ (a > 0),
            torch.logical_not(whole),
            (a > 1) + (b <= 0),
            torch.isin(whole, torch.tensor([1, 2])),
        ),
        *(
            torch.bucketize(a + 0, torch.tensor([-1.0, 0.5])),
            functional.one_hot(whole.abs() % 3, 3),
            a.log().isnan(),
        ),
        *(x.amin((1, 2)), x.var(1), x.norm(dim=2), x.logsumexp(2), x.cumsum(2), x.prod(1), x.gt(0).all(1)),
        *(functional.glu(x, 1), functional.normalize(x, dim=1), functional.layer_norm(x, [9]), x.triu(1)),
        functional.mse_loss(a, b, reduction="none").mean(1),
        *(a.copysign(b), a.logaddexp(b), x.log().nansum(2)),
    )


def test_assorted_operations_in_batches_and_singly():
    model = Applied(lambda x: tuple(part.float() for part in assorted(x)))
    library = quickly_built(sources_for(model, (2, 9)))
    for events in (1, 21):
        assert_equal(library, model, random_inputs([(2, 9)], events)[0])


def test_a_position_beyond_an_embedding_gives_nan_in_its_own_event():
    model = Applied(
        lambda x, table: table(x.long().abs().clamp(max=9) - (x < -9).long() * 10).sum(1), nn.Embedding(10, 2)
    )
    inputs = np.ones((3, 8), np.float32)
    inputs[1, 2] = -20
    (found,) = quickly_built(sources_for(model, (8,)))([inputs])
    assert np.isnan(found[1]).all() and np.isfinite(found[[0, 2]]).all()


def test_a_cut_on_a_quotient_takes_torchs_side_at_a_tie():
    model = Applied(lambda x: ((x / 100 < 2.4).float(), (x / 41 >= 1).float()))
    assert_equal(quickly_built(sources_for(model, (4,)), 2), model, np.arange(400, dtype="f4").reshape(-1, 4))


def products_counter(model, shape):
    """Return a function that tells how many vector products the export makes for some events."""
    sources = sources_for(model, shape)
    counting = re.sub(r"(model_nn_fma\(model_nn_floats a[^{]*\{)", r"\1 products++;", sources.source)
    library = quickly_built(replace(sources, source=f"long products;\n{counting}"), 2)
    products = ctypes.c_long.in_dll(library._loaded, "products")

    def count(events):
        products.value = 0
        assert_equal(library, model, events)
        return products.value

    return count


@pytest.mark.parametrize("name", ["deep sets", "counted", "transformer"])
def test_padding_costs_no_products(name):
    count = products_counter(SETS[name]().eval(), (64, 4))
    assert count(padded([7], 64)) < 0.2 * count(padded([64], 64))


def test_a_model_that_provably_masks_its_padding_computes_no_padded_row():
    def forward(x, layer):
        hidden, is_real = layer(x), (x != 0).any(-1, keepdim=True)
        return (hidden * is_real).sum(1), hidden.masked_fill(~is_real, -0.5).amax(1)

    count = products_counter(Applied(forward, nn.Linear(4, 6)), (32, 4))
    assert count(padded([0], 32)) <= count(padded([8], 32)) == count(padded([32], 32)) / 4
    assert count(padded([8], 32) + 1) > count(padded([8], 32))


def test_a_convolution_costs_what_its_nonzero_weights_cost():
    model = sparsified(nn.Conv2d(16, 16, 3, padding=1), 0.1)
    products = products_counter(model, (16, 8, 8))(random_inputs([(16, 8, 8)], 1)[0])
    assert 1 <= products / (int(model.weight.count_nonzero()) * 8 * 8 / 4) < 1.1


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed):
    network, shape = random_network(seed)
    (events,) = random_inputs([shape], 6)
    events[np.arange(shape[0]) >= np.array([0, 1, 4, 7, 8, 20])[:, None]] = 0
    assert_equal(quickly_built(sources_for(network, shape), 2), network, events)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_for_images(seed):
    network, shape = random_image_network(seed)
    assert_equal(quickly_built(sources_for(network, shape), 2), network, random_inputs([shape], 3)[0])
