"""The C export of `splits`, against the model that draws with the same noise."""

import ctypes

import numpy as np
import pytest
import torch
from c_programs import STRICT, needs, run, sparsified, write_files
from helpers import ROOT, problem_of, showers

from tune_sr.data.layout import parents
from tune_sr.data.loading.events import flatten
from tune_sr.export.branches import BranchModel
from tune_sr.export.description import Description, Port
from tune_sr.export.targets.c.library import build, noise_of_seed
from tune_sr.export.targets.c.sources import generate

# Draws each event of stdin with its number as the seed, on four threads that have only the stated stack.
CALLER = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
static const size_t in_sizes[] = model_INPUT_SIZES;
static float *coarse[model_INPUTS - 1], images[4][EVENTS][CELLS];
static void *work(void *own) {
    uint32_t *cells = malloc(4 * CELLS);
    float *energies = malloc(4 * CELLS);
    for (size_t event = 0; event < EVENTS; event++) {
        const float *inputs[model_INPUTS - 1];
        for (int n = 0; n < model_INPUTS - 1; n++) inputs[n] = coarse[n] + event * in_sizes[n];
        for (size_t n = model_draw(inputs, event, cells, energies, CELLS); n--;)
            ((float *)own)[event * CELLS + cells[n]] += energies[n];
    }
    return NULL;
}
int main(void) {
    pthread_t threads[4];
    pthread_attr_t small;
    for (int n = 0; n < model_INPUTS - 1; n++) {
        coarse[n] = malloc(4 * EVENTS * in_sizes[n]);
        if (fread(coarse[n], 4 * in_sizes[n], EVENTS, stdin) != EVENTS) return 1;
    }
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, model_STACK_BYTES + MORE_STACK);
    for (int t = 0; t < 4; t++) pthread_create(threads + t, &small, work, images[t]);
    for (int t = 0; t < 4; t++) pthread_join(threads[t], NULL);
    fwrite(images, sizeof images, 1, stdout);
    return fflush(stdout), _Exit(0), 0;
}
"""


class Case:
    """A network with random weights, large enough for each feature to count, and some events for it."""

    def __init__(self, space, density=0.5, events=24, **settings):
        needs("gcc")
        problem = problem_of(space)
        settings = problem.task.models["splits"](**{"width": 8, "depth": 1} | settings)
        torch.manual_seed(0)
        self.network = sparsified(problem.models.build(settings.model_dump(), 0), density)
        self.model = BranchModel(self.network, problem.task, problem.summary)
        self.cells = flatten(problem.open_splits().train.take(np.arange(events))[0]).numpy()
        self.cells[0, : self.network.coarse.size] = 0
        self.cells[1, : self.network.coarse.size : 2] *= -1
        self.branches = self.model.branches(self.cells)
        ports = (
            tuple(Port(f"x{n}", array.shape[1:]) for n, array in enumerate(arrays))
            for arrays in (self.branches, self.model.run(self.branches))
        )
        description = Description(*ports, (), "super_resolution", 0, {}, "0")
        self.sources = generate(self.network.walk_program, description, "model")

    def assert_drawn(self, found, branches):
        """A last digit may tip a draw in one event."""
        found, wanted = (flatten(list(map(torch.tensor, side))) for side in (found, self.model.run(branches)))
        step = self.network.mixture.step
        assert (~torch.isclose(found, wanted, rtol=1e-3, atol=1e-4 + 2 * step).all(1)).sum() <= 1
        coarse = torch.tensor(self.cells[:, : self.network.coarse.size]).double()
        parent = torch.tensor(parents(self.network.coarse, self.network.fine)[0])
        assert (torch.zeros_like(coarse).index_add(1, parent, found.double()) == coarse).all()


def gridded(folder, block, **data):
    generator, shape = np.random.default_rng(0), (40, *(3 * np.array(block)))
    fine = (0.05 + generator.exponential(1, shape)) * (generator.random(shape) < 0.4)
    numbers = {"beam": 10 ** generator.uniform(3, 6, (40, 2)), "angle": generator.normal(size=40)}
    np.savez(folder / "x.npz", fine=np.float32(fine), **numbers)
    targets = {"files": str(folder / "x.npz"), "branch": "fine"}
    return showers(
        data={"inputs": {"coarsen": list(block)}, "targets": targets} | data, model={"name": "splits"}
    )


@pytest.fixture(scope="module")
def real():
    return Case(showers(model={"name": "splits"}), events=12)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    return Case(gridded(folder, (3, 5, 2), periodic=["rows"], conditions=["beam", "angle"]), density=1)


@pytest.mark.parametrize(
    ("block", "data", "settings"),
    [
        ((1, 1, 2), {}, {"density": 0.02}),
        ((2, 1, 1), {"periodic": ["rows", "columns"]}, {"activation": "relu", "depth": 2}),
        ((1, 7, 3), {"periodic": ["columns"]}, {"density": 1, "width": 72}),  # too many weights for tiles
    ],
)
def test_it_draws_what_the_model_does_on_any_grid(tmp_path, block, data, settings):
    case = Case(gridded(tmp_path, block, **data), **settings)
    case.assert_drawn(build(case.sources, ("gcc",), ["-O1", *STRICT])(case.branches), case.branches)


def test_it_draws_real_showers_whose_layers_differ(real):
    real.assert_drawn(build(real.sources, ("gcc",))(real.branches), real.branches)


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("clang", "-O2 -march=native -std=c99"), ("g++", "-O1 -U__SSE2__ -x c++ -std=c++11")],
)
def test_other_compilers_build_it_without_warnings(uneven, compiler, flags):
    needs(compiler)
    library = build(uneven.sources, (compiler,), [*STRICT, *flags.split()])
    uneven.assert_drawn(library(uneven.branches), uneven.branches)


@pytest.mark.parametrize(
    "flags",
    [
        "-O2 -march=native -DMORE_STACK=PTHREAD_STACK_MIN -include limits.h",
        "-O0 -fsanitize=address,undefined -DMORE_STACK=8000000",
    ],
)
def test_threads_draw_the_showers_of_their_seeds(uneven, tmp_path, flags):
    events, size = uneven.branches[-1].shape
    (tmp_path / "caller.c").write_text(CALLER)
    files = ["caller.c", write_files(uneven.sources, tmp_path), f"-DEVENTS={events}", f"-DCELLS={size}"]
    run("gcc", *flags.split(), "-pthread", *files, "-lm", folder=tmp_path)
    coarse = uneven.branches[:-1]
    printed = run(tmp_path / "a.out", data=b"".join(np.float32(branch).tobytes() for branch in coarse))
    images = np.frombuffer(printed, np.float32).reshape(4, events, size)
    assert (images == images[0]).all()
    uneven.assert_drawn([images[0]], [*coarse, np.stack([noise_of_seed(n, size) for n in range(events)])])


def test_neighbouring_seeds_give_uniform_and_unrelated_noise():
    noise = np.stack([noise_of_seed(seed, 500) for seed in range(500)])
    assert (
        noise_of_seed(0, 1)[0] == (0xE220A8397B1DCDAF >> 40) / 2**24
    )  # the generator's published first output
    assert np.abs(np.sort(noise.ravel()) - np.linspace(0, 1, noise.size)).max() < 0.004
    for table in (noise, noise.T):
        assert np.abs(np.corrcoef(table) - np.eye(500)).max() < 0.23  # about five standard deviations


def test_a_list_holds_only_cells_with_energy_and_keeps_to_its_room(uneven):
    library, event = (
        build(uneven.sources, ("gcc",), ["-O1"]),
        [np.float32(one[2:3]) for one in uneven.branches],
    )
    cells, energies = library.new_list()
    length = library.bind_list(event, cells, energies, 2**63 + 5)()
    assert 20 < length == len(set(cells[:length])) and (energies[:length] > 0).all()
    few_cells, few_energies = library.new_list()
    assert library.bind_list(event, few_cells[:5], few_energies[:5], 2**63 + 5)() == length
    assert (few_cells[:5] == cells[:5]).all() and not few_cells[5:].any() and not few_energies[5:].any()

    event[0].flat[:4] = np.nan, np.inf, 1e-42, 3e38
    length = library.bind_list(event, cells, energies)()
    assert length == len(set(cells[:length])) and np.isnan(energies[:length]).any()


def test_the_example_in_the_docs_conserves_energy(real, tmp_path):
    example = (ROOT / "docs/drawing.md").read_text().split("```c\n")[1].split("```")[0]
    (tmp_path / "example.c").write_text(example)
    files = ["example.c", write_files(real.sources, tmp_path)]
    run("gcc", *STRICT, "-shared", "-fPIC", *files, "-o", "example.so", "-lm", folder=tmp_path)
    deposits, event = [], [np.ascontiguousarray(branch[2]) for branch in real.branches[:-1]]
    deposit = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_float)(
        lambda _, energy: deposits.append(energy)
    )
    pointers = (ctypes.c_void_p * len(event))(*(branch.ctypes.data for branch in event))
    assert ctypes.CDLL(tmp_path / "example.so").simulate(pointers, ctypes.c_uint64(7), deposit) == 0
    assert sum(deposits) == real.cells[2].sum(dtype=float)
