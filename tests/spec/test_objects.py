"""From Python, objects work where names do. Models get their inputs in the form that they take."""

import functools
import subprocess
import sys
import threading

import nbclient
import nbformat
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import ROOT, assert_same_run, problem_of, search_serially
from torch import nn
from torch.nn.utils import prune as torch_prune
from torch.utils.data import TensorDataset

import tune_sr
from tune_sr import InputError, SearchError
from tune_sr.data.loading.calling import call
from tune_sr.store.fingerprint import fingerprint

GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(200) % 2
CELLS = torch.rand(200, 4, generator=GENERATOR) + LABELS[:, None] * torch.tensor([1, -1, 0, 0])
NOISE = torch.rand(200, 4, generator=GENERATOR)
TYPES = torch.randint(3, (200, 4), generator=GENERATOR) + 3 * LABELS[:, None]


def space_of(data, model, **sections):
    training = {"epochs": 4, "batch_size": 20, "lr": 0.1} | sections.pop("training", {})
    base = {"task": "classification", "data": data, "model": model, "search": {"trials": 1}}
    return base | {"training": training} | sections


def learnt(space, out, **options):
    results = search_serially(space, out, **options)
    assert results.rounds["val_accuracy"][0] > 0.9
    return results


class Net(nn.Module):
    def __init__(self, width=8, activation=nn.ReLU, outputs=2):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, outputs))

    def forward(self, x):
        return self.layers(x)


class Items:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 200

    def __getitem__(self, n):
        return self.item(n)


@pytest.mark.parametrize(
    "data",
    [
        {"inputs": CELLS.numpy(), "targets": LABELS.numpy()},
        {"inputs": CELLS, "targets": LABELS.tolist()},
        {"inputs": pd.DataFrame(CELLS.numpy()), "targets": pd.Series(["a", "b"] * 100, dtype="category")},
        {"inputs": CELLS, "targets": ["a", "b"] * 100},
        {"dataset": TensorDataset(CELLS, LABELS)},
        {"dataset": functools.partial(TensorDataset, CELLS, LABELS)},
    ],
)
def test_arrays_frames_and_datasets_serve_as_data(tmp_path, data):
    results = learnt(space_of(data, Net), tmp_path / "run")
    assert type(results.model()) is Net and (tmp_path / "run/run.json").stat().st_size < 9000
    assert (results.model()(CELLS).argmax(1) == LABELS).float().mean() > 0.9


def test_classes_are_searched_and_a_loss_and_a_metric_are_objects(tmp_path):
    def right(logits, labels):
        return (logits.argmax(1) == labels).float().mean()

    model = {"name": Net, "activation": {"grid": [nn.Tanh, nn.GELU]}}
    search, training = {"metric": right, "mode": "max"}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.5)}
    training["optimizer"] = torch.optim.RMSprop
    results = learnt(
        space_of({"inputs": CELLS, "targets": LABELS}, model, search=search, training=training), tmp_path
    )
    assert results.trials["model.activation"].tolist() == ["object:Tanh", "object:GELU"]
    assert results.rounds["val_right"][0] == pytest.approx(results.rounds["val_accuracy"][0])
    assert results.epochs["val_loss"].min() > 0.56  # the entropy of the smoothed labels


def test_a_trained_module_is_round_0_and_is_left_as_it_is(tmp_path):
    module = Net().train()
    torch_prune.l1_unstructured(module.layers[0], "weight", 0.5)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    space = space_of(
        {"inputs": CELLS, "targets": LABELS},
        nn.DataParallel(module),
        training={"epochs": 0},
        search={"initial_weights": {"keep_zeros": True}},
        pruning={"sparsity": [0.6], "training": {"epochs": 2}},
        controls=["reinit"],
    )
    results = search_serially(space, tmp_path / "run")
    torch.testing.assert_close(results.model(0)(CELLS), module(CELLS))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and not results.model(1).layers[0].weight[module.layers[0].weight == 0].any()


SCRIPT = """
import functools
import torch
from torch import nn
import helper
from helpers import Interrupted, search_serially
{padding}
helper.inner.GAIN = {gain}

@functools.cache
def gain():
    return helper.inner.GAIN

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.gain * self.layer(x)

    @functools.cached_property
    def gain(self):
        return gain()

cells = torch.rand(60, 4, generator=torch.Generator().manual_seed(0))
space = {{
    "task": "classification",
    "data": {{"dataset": torch.utils.data.TensorDataset(cells, (cells[:, 0] > 0.5).long())}},
    "model": "__main__:Net",
    "training": {{"epochs": 3, "lr": 0.1, "loss": lambda *pair: nn.functional.cross_entropy(*pair)}},
}}
try:
    search_serially(space, "cut", stop_after={stop})
    search_serially(space, "whole")
except Interrupted:
    pass
"""


def test_a_scripts_run_resumes_opens_elsewhere_and_notices_other_code(tmp_path, monkeypatch, run_cli):
    def launch(**values):
        (tmp_path / "script.py").write_text(SCRIPT.format(**values))
        return subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "helper.py").write_text("import inner")
    (tmp_path / "inner.py").write_text("GAIN = 1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    assert launch(padding="", gain=2, stop=1).returncode == 0
    assert "__main__:Net (its code has changed" in launch(padding="", gain=3, stop=None).stderr
    assert launch(padding="\n# moved down\n", gain=2, stop=None).returncode == 0
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "another cache"))
    assert_same_run(tune_sr.load(tmp_path / "cut"), tune_sr.load(tmp_path / "whole"))
    assert "finished already" in run_cli("search", tmp_path / "cut/space.yaml", "--out", tmp_path / "cut")
    assert "object of a script or a notebook" in run_cli("check", tmp_path / "cut/space.yaml", status=2)


def test_a_fingerprint_follows_values_and_code_alone():
    def made(gain):
        torch.manual_seed(0)
        module = Net()
        module.register_forward_hook(lambda *arguments: gain * arguments[-1])
        return module

    changed = made(1)
    changed.layers[0].weight.data[0, 0] += 1
    assert fingerprint(made(1)) == fingerprint(made(1))
    assert len({fingerprint(made(1)), fingerprint(made(2)), fingerprint(changed)}) == 3


def test_what_cannot_be_sent_or_called_is_refused(tmp_path):
    locked, data = Net(), {"inputs": CELLS, "targets": LABELS}
    locked.lock = threading.Lock()
    for model, message in ((locked, "cannot be sent"), ({"name": Net(), "width": 3}, "takes no arguments")):
        with pytest.raises(InputError, match=message):
            search_serially(space_of(data, model), tmp_path / "run")


class TwoInputs(nn.Module):
    """The class shows in the first input alone, so swapping the two would show."""

    def __init__(self):
        super().__init__()
        self.embedding, self.hidden, self.head = nn.Embedding(6, 3), nn.Linear(12, 10), nn.Linear(10, 2)

    def both(self, types, noise):
        return self.head(self.hidden(self.embedding(types).flatten(1)).relu()) + 0 * noise[:, :2]


class ByArguments(TwoInputs):
    def forward(self, types, noise):
        return self.both(types, noise)


class ByOptional(TwoInputs):
    def forward(self, types, noise=None):
        return self.both(types, noise)


class ByList(TwoInputs):
    def forward(self, inputs):
        types, noise = inputs
        return self.both(types, noise)


class ByDict(TwoInputs):
    def forward(self, inputs):
        return self.both(**inputs)


class FloatsByIndex(Net):
    def forward(self, inputs):
        return self.layers(inputs[1] + 0 * inputs[0])


class Stacked(Net):
    def forward(self, image):
        return self.layers(image[:, 1])


AS_TUPLE = {"dataset": Items(lambda n: ((TYPES[n], NOISE[n]), LABELS[n]))}
AS_DICT = {"dataset": Items(lambda n: ({"noise": NOISE[n], "types": TYPES[n]}, LABELS[n]))}
FLOATS = {"dataset": Items(lambda n: ((NOISE[n], CELLS[n]), LABELS[n]))}
KEYS = {"dataset": Items(lambda n: {"noise": NOISE[n], "types": TYPES[n], "target": LABELS[n]})}


@pytest.mark.parametrize(
    ("data", "model"),
    [
        (AS_TUPLE, ByArguments),
        (AS_TUPLE, ByOptional),
        (AS_TUPLE, ByList),
        (AS_DICT, ByArguments),
        (AS_DICT, ByDict),
        (KEYS | {"input_key": ["noise", "types"]}, ByArguments),
        (FLOATS, FloatsByIndex),
        (FLOATS, Stacked),
        ({"inputs": {"noise": NOISE, "types": TYPES}, "targets": LABELS}, ByArguments),
        ({"inputs": (TYPES, NOISE), "targets": LABELS}, ByList),
    ],
)
def test_several_inputs_reach_a_model_as_it_takes_them(tmp_path, run_cli, data, model):
    pruning = {"sparsity": [0.2], "structured": True, "training": {"epochs": 0}}
    learnt(space_of(data, model, pruning=pruning), tmp_path / "run")
    assert "Checked" in run_cli("export", tmp_path / "run", "--output", tmp_path / "m.onnx")
    if "dataset" in data and issubclass(model, TwoInputs):
        types = {entry.type for entry in onnxruntime.InferenceSession(tmp_path / "m.onnx").get_inputs()}
        assert types == {"tensor(int64)", "tensor(float)"}


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss])
@pytest.mark.parametrize("flat", [False, True])
def test_one_logit_serves_two_classes(tmp_path, run_cli, loss, flat):
    def make():
        return nn.Sequential(Net(outputs=1), nn.Flatten(0) if flat else nn.Identity())

    space = space_of(
        {"inputs": CELLS, "targets": LABELS}, make, training={"loss": loss}, pruning={"rounds": 0}
    )
    results = learnt(space, tmp_path / "run")
    for suffix in (".onnx", ".c"):
        run_cli("export", tmp_path / "run", "--output", tmp_path / f"m{suffix}")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"inputs": CELLS.numpy()})
    second = results.model()(CELLS).detach().flatten().sigmoid()
    np.testing.assert_allclose(found, torch.stack([1 - second, second], 1), atol=1e-6)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Linear(1, 2)

    def forward(self, pt, mask=None):
        pt = pt.flatten(1)
        return (self.each(pt[..., None]) * (1 if mask is None else mask[..., None])).sum(1)


class WithCode(TwoInputs):
    def forward(self, noise, code):
        return self.both(torch.stack([code] * 4, 1), torch.cat([noise, self.embedding(code)], 1))


def test_inputs_go_to_the_arguments_of_their_names(tmp_path):
    module, mask = Masked(), NOISE.round()
    space = space_of(
        {"inputs": {"mask": mask, "pt": CELLS}, "targets": LABELS}, module, training={"epochs": 0}
    )
    problem = problem_of(space)
    found = call(problem.models.build(problem.settings.model), problem.open_splits().train.events[:][0])
    torch.testing.assert_close(found, module(CELLS, mask))
    crossed = {"inputs": {"noise": TYPES, "other": NOISE}, "targets": LABELS}
    with pytest.raises(SearchError, match="argument"):
        search_serially(space_of(crossed, ByArguments), tmp_path / "crossed")
    learnt(
        space_of({"inputs": {"noise": NOISE, "code": TYPES[:, 0]}, "targets": LABELS}, WithCode),
        tmp_path / "run",
    )


def test_tables_that_do_not_belong_together_are_refused():
    frame = pd.DataFrame({"a": CELLS[:, 0], "b": NOISE[:, 0], "label": LABELS})
    for inputs, message in (
        (frame, "label is among the inputs"),
        (frame[["a", "b"]].sort_values("b"), "different orders"),
        (frame.assign(label=[1, "a"] * 100), "one plain type"),
    ):
        with pytest.raises(InputError, match=message):
            problem_of(space_of({"inputs": inputs, "targets": frame["label"]}, "mlp"))


class Squeezed(Net):
    def forward(self, x):
        return self.layers(x).squeeze()


class TwoHeads(Net):
    def forward(self, x):
        return (self.layers(x), x @ self.layers[0].weight.T) if self.training else self.layers(x)


@pytest.mark.parametrize(
    ("task", "outputs"), [("classification", 1), ("classification", 2), ("regression", 1)]
)
def test_a_model_that_squeezes_serves_a_lone_event(tmp_path, run_cli, task, outputs):
    data, model = {"inputs": CELLS, "targets": LABELS}, {"name": Squeezed, "outputs": outputs}
    search_serially(space_of(data, model, task=task, training={"batch_size": 139}), tmp_path / "run")
    for suffix in (".onnx", ".c", ".pt2"):
        assert "Checked" in run_cli("export", tmp_path / "run", "--output", tmp_path / f"m{suffix}")


def test_a_users_loss_gets_the_further_heads_of_training(tmp_path):
    def loss(output, target):
        logits, hidden = output if isinstance(output, tuple) else (output, torch.zeros(1))
        return nn.functional.cross_entropy(logits, target) + 0.01 * hidden.square().mean()

    learnt(space_of({"inputs": CELLS, "targets": LABELS}, TwoHeads, training={"loss": loss}), tmp_path)


def test_probabilities_are_not_taken_for_logits_in_silence(tmp_path):
    data = {"inputs": CELLS, "targets": LABELS}
    with pytest.raises(InputError, match="ends in a sigmoid"):
        search_serially(
            space_of(data, nn.Sequential(Net(outputs=1), nn.Sigmoid(), nn.Flatten(0))), tmp_path / "a"
        )
    with pytest.raises(InputError, match="returns probabilities"):
        search_serially(space_of(data, nn.Sequential(Net(), nn.Softmax(1))), tmp_path / "b")


def test_a_loss_that_is_no_mean_over_events_cannot_take_weights(tmp_path):
    def loss(output, target):
        return nn.functional.cross_entropy(output, target, weight=torch.tensor([1.0, 9.0]))

    data = {"inputs": CELLS, "targets": LABELS, "weight": torch.ones(200)}
    with pytest.raises(SearchError, match="no plain mean"):
        search_serially(space_of(data, Net, training={"loss": loss}), tmp_path)


TRUSTED = torch.arange(200) % 3 == 0
MOSTLY_WRONG = torch.where(TRUSTED, LABELS, 1 - LABELS)


@pytest.mark.parametrize(
    "data",
    [
        {"dataset": TensorDataset(CELLS, MOSTLY_WRONG, TRUSTED.float())},
        {"dataset": Items(lambda n: (CELLS[n], MOSTLY_WRONG[n], int(TRUSTED[n])))},
        {
            "dataset": Items(lambda n: {"img": CELLS[n], "target": MOSTLY_WRONG[n], "w": TRUSTED[n]}),
            "weight": "w",
        },
        {"inputs": CELLS, "targets": MOSTLY_WRONG, "weight": TRUSTED.double()},
    ],
)
@pytest.mark.parametrize("loss", [None, lambda output, target: nn.functional.cross_entropy(output, target)])
def test_events_without_weight_do_no_harm(tmp_path, data, loss):
    model = learnt(space_of(data, Net, training={"loss": loss}), tmp_path / "run").model()
    assert (model(CELLS).argmax(1) == LABELS).float().mean() > 0.9


@pytest.mark.parametrize("third", [lambda n: n, lambda n: f"event {n}"])
def test_a_third_item_that_is_no_weight_is_passed_over_with_a_warning(tmp_path, third):
    learnt(space_of({"dataset": Items(lambda n: (CELLS[n], LABELS[n], third(n)))}, Net), tmp_path / "run")
    log = (tmp_path / "run/log.txt").read_text()
    assert "only the first two are used" in log and "count by their weights" not in log


@pytest.mark.ray
def test_the_example_notebook_runs_and_shows_its_progress_in_place(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    (tmp_path / "search_spaces").symlink_to(ROOT / "search_spaces")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path / "docs"}}
    ).execute()
    progress, table = next(cell.outputs for cell in notebook.cells if "tune_sr.search" in cell.source)
    assert "Round 1: 80.0% sparse" in progress.data["text/plain"] and "<table" in table.data["text/html"]
    results = tune_sr.load(tmp_path / "docs/runs/notebook")
    assert results.rounds["val_accuracy"].min() > 0.7 and results.model(1)(torch.ones(2, 16)).shape == (2, 3)
