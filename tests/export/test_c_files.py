"""The exported C as its users meet it: compilers, processors, C++, threads, names and files."""

import json
import platform
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from c_programs import STRICT, needs, run, sources_for, sparsified, write_files
from helpers import ROOT, blobs, search_serially
from torch import nn

from tune_sr.export.check import deviation
from tune_sr.export.description import Port
from tune_sr.export.targets.c import sources_of
from tune_sr.export.targets.c.library import build
from tune_sr.export.targets.c.sources import generate
from tune_sr.export.trained import load_trained
from tune_sr.graph.capture import capture_shapes

# Reads events, and computes them on four threads at once. Each has only the stack that the header states, and
# arrays that start one float past an aligned address and end where their memory does.
CALLER = r"""
#include <pthread.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
static const size_t in_sizes[] = model_INPUT_SIZES, out_sizes[] = model_OUTPUT_SIZES;
static const float *inputs[model_INPUTS];
static float *outputs[4][model_OUTPUTS];
static size_t events;
static float *floats(size_t count) { return (float *)malloc(4 * (count + 1)) + 1; }
static void *work(void *own) {
    model_predict(NULL, NULL, 0);
    model_predict(inputs, (float **)own, events);
    return NULL;
}
int main(int count, char **arguments) {
    pthread_t threads[4];
    pthread_attr_t small;
    events = (size_t)atoi(arguments[count - 1]);
    for (int n = 0; n < model_INPUTS; n++) {
        float *values = floats(events * in_sizes[n]);
        if (fread(values, 4 * in_sizes[n], events, stdin) != events) return 1;
        inputs[n] = values;
    }
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, model_STACK_BYTES + PTHREAD_STACK_MIN);
    for (int t = 0; t < 4; t++) {
        for (int n = 0; n < model_OUTPUTS; n++) outputs[t][n] = floats(events * out_sizes[n]);
        pthread_create(threads + t, &small, work, outputs[t]);
    }
    for (int t = 0; t < 4; t++) pthread_join(threads[t], NULL);
    for (int n = 0; n < model_OUTPUTS; n++) {
        for (int t = 1; t < 4; t++)
            if (memcmp(outputs[0][n], outputs[t][n], 4 * events * out_sizes[n])) return 2;
        fwrite(outputs[0][n], 4 * out_sizes[n], events, stdout);
    }
    return fflush(stdout), _Exit(0), 0;
}
"""


def _trained(run, number):
    stored = run[2]._stored
    return load_trained(stored, stored.winner(number))


@pytest.fixture(scope="module", params=["shower_run", "blob_run"])
def trained(request):
    return _trained(request.getfixturevalue(request.param), 1)


def _has(feature):
    return platform.machine() == "x86_64" and feature in Path("/proc/cpuinfo").read_text().split()


def _program(trained, folder, compiler, flags, emulator=()):
    """The export inside CALLER, as a Runtime."""
    sources = sources_of(trained)
    (folder / "caller.c").write_text(CALLER)
    run(compiler, *flags, "-pthread", "caller.c", write_files(sources, folder), "-lm", folder=folder)

    def runtime(branches):
        events, ports = len(branches[0]), sources.description.outputs
        data = b"".join(np.float32(branch).tobytes() for branch in branches)
        values = np.frombuffer(run(*emulator, folder / "a.out", events, data=data), np.float32)
        parts = np.split(values, np.cumsum([events * port.size for port in ports])[:-1])
        return [part.reshape(events, *port.shape) for part, port in zip(parts, ports, strict=True)]

    return runtime


@pytest.mark.parametrize(
    ("compiler", "feature", "flags"),
    [
        ("gcc", "sse2", "-O2 -std=c99"),
        ("gcc", "avx", "-O1 -mavx"),
        ("gcc", "avx2", "-O3 -mavx2 -mfma"),
        ("gcc", "avx512f", "-O2 -mavx512f"),
        ("gcc", "sse2", "-O1 -U__SSE2__"),
        ("clang", "avx2", "-O2 -mavx2 -std=c99"),
        ("clang", "avx512f", "-O2 -mavx512f"),
        ("g++", "sse2", "-O2 -march=native -x c++ -std=c++11"),
    ],
)
def test_it_builds_without_warnings_and_is_right_at_any_width(trained, tmp_path, compiler, feature, flags):
    needs(compiler)
    if not _has(feature):
        pytest.skip(f"needs {feature}")
    assert deviation(trained, build(sources_of(trained), (compiler,), [*STRICT, *flags.split()])) < 1e-5


def test_threads_share_it_within_the_stated_stack(trained, tmp_path):
    needs("gcc")
    assert deviation(trained, _program(trained, tmp_path, "gcc", ["-O2", "-march=native"])) < 1e-5


def test_it_stays_inside_its_arrays(trained, tmp_path):
    needs("gcc")
    flags = ["-O0", "-march=native", "-fsanitize=address,undefined", "-DPTHREAD_STACK_MIN=8000000", "-w"]
    assert deviation(trained, _program(trained, tmp_path, "gcc", flags)) < 1e-5


def test_it_is_right_on_arm(trained, tmp_path):
    needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    flags = ["-O2", "-static", *STRICT]
    assert (
        deviation(trained, _program(trained, tmp_path, "aarch64-linux-gnu-gcc", flags, ["qemu-aarch64"]))
        < 1e-5
    )


@pytest.fixture(scope="module")
def hot_pixels(tmp_path_factory):
    """A quantised network with convolutions and a masked mean. The sums of two layers need float64."""
    folder = tmp_path_factory.mktemp("hot_pixels")
    space = blobs(
        folder,
        model={"name": f"{ROOT}/tests/physics_models.py:HotPixels"},
        training={"epochs": 1},
        search={"trials": 1},
        quantization={
            "bits": 5,
            "layers": {"mix": {"weights": 14, "activations": 14}, "each": {"weights": 20}},
        },
    )
    stored = search_serially(space, folder / "run")._stored
    return load_trained(stored, stored.winner(0))


@pytest.mark.parametrize(
    ("programs", "flags"),
    [
        ("gcc", "-O0 -march=native -fsanitize=address,undefined -DPTHREAD_STACK_MIN=8000000 -w"),
        ("clang", f"-O2 -march=native {' '.join(STRICT)}"),
        ("aarch64-linux-gnu-gcc qemu-aarch64", f"-O1 -static {' '.join(STRICT)}"),
    ],
)
def test_a_quantised_network_on_pixels_takes_the_same_steps(hot_pixels, tmp_path, programs, flags):
    compiler, *emulator = programs.split()
    needs(compiler, *emulator)
    assert sources_of(hot_pixels).source.count("nn_long_sums(") == 3  # One is the kernel itself.
    images = [np.random.default_rng(0).random((200, 1, 6, 6), np.float32) * 2]
    (found,) = _program(hot_pixels, tmp_path, compiler, flags.split(), emulator)(images)
    np.testing.assert_allclose(found, hot_pixels.reference.run(images)[0], rtol=2e-6)


def test_it_has_no_mutable_state_and_its_frames_fit_the_stated_stack(trained, tmp_path):
    needs("gcc", "nm")
    sources = sources_of(trained)
    run(
        "gcc",
        "-O2",
        "-march=native",
        "-fno-pie",
        "-fstack-usage",
        "-c",
        write_files(sources, tmp_path),
        folder=tmp_path,
    )
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "model.o").decode().splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtrU")
    assert {name for kind, name in symbols if kind == "T"} <= {"model_predict", "model_predict_lit"}
    frames = sorted(int(line.split("\t")[1]) for line in (tmp_path / "model.su").read_text().splitlines())
    callees = frames[: -2 if sources.lists_cells else -1]
    assert frames[-1] + sum(callees) < int(re.search(r"STACK_BYTES (\d+)", sources.header)[1])


def test_the_example_in_the_docs_builds_beside_a_second_export(shower_run, blob_run, run_cli, tmp_path):
    needs("gcc", "g++")
    page = (ROOT / "docs/export.md").read_text()
    (tmp_path / "main.cpp").write_text(re.search(r"```cpp\n(.*?)```", page, re.DOTALL)[1])
    run_cli("export", shower_run[1], "--output", tmp_path / "model.c", "--round", 1)
    run_cli("export", blob_run[1], "--output", tmp_path / "other.c")
    run("sh", "-ec", re.search(r"```sh\n(gcc .*?)```", page, re.DOTALL)[1], folder=tmp_path)
    (tmp_path / "both.cpp").write_text('#include "other.h"\n#include "model.c"\n#include "other.c"\n')
    run("g++", *STRICT, "main.cpp", "both.cpp", "-o", "together", folder=tmp_path)
    run("gcc", "-c", "other.c", folder=tmp_path)
    run("g++", *STRICT, "main.cpp", "model.o", "other.o", "-o", "linked", folder=tmp_path)

    trained = _trained(shower_run, 1)
    branches = trained.reference.branches(trained.events[:3])
    (tmp_path / "coarse.bin").write_bytes(b"".join(branch.tobytes() for branch in branches))
    hottest = trained.reference.run(branches)[0].reshape(3, -1).max(1)
    for program in ("reconstruct", "together", "linked"):
        printed = run(tmp_path / program, "coarse.bin", 3, folder=tmp_path).decode().splitlines()
        np.testing.assert_allclose([float(line.split()[-1]) for line in printed], hottest, rtol=1e-4)


def test_a_short_list_of_lit_cells_is_cut_and_gives_the_whole_length(shower_run):
    needs("gcc")
    trained = _trained(shower_run, 1)
    library, event = build(sources_of(trained), ("gcc",)), trained.reference.branches(trained.events[:1])
    cells, energies = library.new_list()
    length = library.bind_list(event, cells, energies)()
    assert 20 < length < len(cells) / 2 and len(set(cells[:length])) == length
    few_cells, few_energies = library.new_list()
    assert library.bind_list(event, few_cells[:5], few_energies[:5])() == length
    assert (few_cells[:5] == cells[:5]).all() and not few_cells[5:].any() and not few_energies[5:].any()


@pytest.mark.parametrize("stem", ["2nd try-é", "a*/ b", "nn_model", "NAME", "_"])
def test_names_stay_text(tmp_path, stem):
    needs("gcc")
    text = 'x*/ int broken = ; /* "\\\n??/ é nn_a NAME_b {{ 1 }}\0'
    model = sparsified(nn.Linear(3, 2), 1)
    description = replace(
        sources_for(model, (3,)).description,
        inputs=(Port(text, (3,), text),),
        classes=(text, "b"),
        metrics={text: 1.0},
    )
    sources = generate(lambda: capture_shapes(model, [(3,)], torch.float32), description, stem)
    name = sources.name
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include "{name}.h"\nint main(void) {{\n'
        f"const char *names[] = {name}_INPUT_NAMES, *classes[] = {name}_CLASSES;\n"
        f'{name}_predict(0, 0, 0); printf("%s%s", names[0], classes[0]); return 0; }}\n'
    )
    run("gcc", "-std=c99", *STRICT, "main.c", write_files(sources, tmp_path), "-lm", folder=tmp_path)
    assert run(tmp_path / "a.out").decode() == 2 * text[:-1]


def test_a_header_of_the_users_own_is_never_replaced(blob_run, run_cli, tmp_path):
    (tmp_path / "m.h").write_text("/* mine */\n")
    assert "m.h" in run_cli("export", blob_run[1], "--output", tmp_path / "m.c", status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["/* mine */\n"]
    (tmp_path / "m.h").unlink()
    for number in (0, 1):
        run_cli("export", blob_run[1], "--output", tmp_path / "m.c", "--round", number)
        assert f"round {number}." in (tmp_path / "m.h").read_text()


def test_without_a_compiler_it_is_written_unchecked_and_not_timed(tmp_path, monkeypatch, capsys, run_cli):
    from tune_sr.cli.main import main

    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    rounds = search_serially(blobs(tmp_path, search={"trials": 1}), tmp_path / "run", publish=True).rounds
    assert rounds[["latency_c_us", "latency_c_single_us"]].isna().all(axis=None)
    assert rounds[["latency_us", "latency_single_us"]].notna().all(axis=None)
    assert run_cli("compare", tmp_path / "run").count("no C compiler") == 1
    assert main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "m.c")]) == 0
    printed = capsys.readouterr()
    assert "unchecked" in printed.err and "Checked" not in printed.out and (tmp_path / "m.h").exists()


def test_a_compiler_that_fails_keeps_the_export_from_being_written(blob_run, tmp_path, monkeypatch, run_cli):
    monkeypatch.setenv("CC", "false")
    assert "false failed" in run_cli("export", blob_run[1], "--output", tmp_path / "m.c", status=1)
    assert not list(tmp_path.iterdir())


def test_every_export_says_what_it_is(blob_run, run_cli, tmp_path):
    for suffix in (".onnx", ".pt2", ".pt", ".c"):
        run_cli("export", blob_run[1], "--output", tmp_path / f"m{suffix}", "--round", 1)
    said = {entry.key: entry.value for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    accuracy = blob_run[2].rounds["test_accuracy"][1]
    assert json.loads(said["inputs"]) == [{"name": "images", "shape": [1, 6, 6], "unit": None}]
    assert json.loads(said["classes"]) == [-5, 22, 211] and said["round"] == "1"
    assert json.loads(said["metrics"])["test_accuracy"] == accuracy
    assert re.match(r"\d+\.\d+", said["tune_sr_version"])
    extra = dict.fromkeys(said, "")
    torch.export.load(tmp_path / "m.pt2", extra_files=extra)
    assert extra == said == torch.load(tmp_path / "m.pt").metadata
    header = (tmp_path / "m.h").read_text()
    for part in ('"images", events x 1 x 6 x 6', "{-5, 22, 211}", f'"test_accuracy": {accuracy:.7g}'):
        assert part in header


def test_images_are_described_with_their_unit(shower_run):
    description = _trained(shower_run, 0).description
    assert {port.unit for port in (*description.inputs, *description.outputs)} == {"MeV"}


def test_each_round_is_timed_in_four_ways(shower_run, run_cli):
    needs("cc")
    rounds = shower_run[2].rounds
    for column in ("latency_us", "latency_single_us", "latency_c_us", "latency_c_single_us"):
        assert (rounds[f"{column}_low"] > 0).all()
        assert rounds[column].between(rounds[f"{column}_low"], rounds[f"{column}_high"]).all()
    speed_up = rounds["latency_c_us"][0] / rounds["latency_c_us"][2]
    assert f"({speed_up:.1f}×)" in run_cli("compare", shower_run[1])


@pytest.mark.parametrize(("low", "warned"), [(14, True), (9, False)])
def test_a_round_that_is_slower_than_the_dense_one_beyond_the_noise_is_warned_of(
    shower_run, tmp_path, run_cli, low, warned
):
    path = shutil.copytree(shower_run[1], tmp_path / "run") / "costs.json"
    costs = json.loads(path.read_text())
    for name, cost in costs["experiments"].items():
        times = (15, low, 16) if name == "round_1" else (10, 9, 11)
        cost.update(zip(("latency_us", "latency_us_low", "latency_us_high"), times, strict=True))
    path.write_text(json.dumps(costs))
    assert (
        "Round 1 is slower than the dense round in onnxruntime" in run_cli("compare", tmp_path / "run")
    ) == warned
