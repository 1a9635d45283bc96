"""Models that return a tuple or a dict."""

import numpy as np
import onnxruntime
import pytest
import torch
import uproot
from helpers import ROOT, blobs, problem_of, search_serially, showers, splits_of
from torch import nn

from tune_sr import InputError
from tune_sr.export.targets.hls4ml.firmware import firmware_of

STEPS = ROOT / "tests" / "data" / "own" / "steps.py"


@pytest.mark.parametrize(
    ("task", "form", "names"),
    [
        ("classification", "tuple", ["probabilities", "output_1", "output_3_0"]),
        ("regression", "dict", ["labels", "images_"]),  # an input is called images
    ],
)
def test_the_first_output_is_scored_and_all_are_exported_and_predicted(tmp_path, run_cli, task, form, names):
    model = {"name": f"{STEPS}:Heads", "form": form, "outputs": 3 if task == "classification" else 1}
    loss = "torch.nn:CrossEntropyLoss" if task == "classification" else "mse"
    space = blobs(tmp_path, task=task, model=model, training={"loss": loss}, pruning={"sparsity": [0.5]})
    space["data"]["targets"] = {"files": space["data"]["targets"], "branch": "labels"}
    results, test = search_serially(space, tmp_path / "run"), splits_of(space).test
    images, codes = test.take(np.arange(len(test)))
    with torch.no_grad():
        returned = results.model(1)(images)
    if task == "classification":
        wanted = [returned[0].softmax(1), returned[1], returned[3][0]]
        is_right = torch.tensor([-5, 22, 211])[returned[0].argmax(1)] == codes
        assert results.rounds.test_accuracy[1] == pytest.approx(float(is_right.double().mean()))
    else:
        wanted = [returned["main"], returned["images"]]
        assert wanted[0].mean() > 30 > wanted[1].abs().max()  # only the first is in the targets' units
        error = (wanted[0].flatten() - codes.flatten()).abs().mean()
        assert results.rounds.test_mae[1] == pytest.approx(float(error), rel=1e-5)

    for ending in ("onnx", "pt2", "c"):
        printed = run_cli("export", tmp_path / "run", "--round", 1, "--output", tmp_path / f"model.{ending}")
        assert f"further outputs: {', '.join(names[1:])}." in printed
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [output.name for output in session.get_outputs()] == names
    program = torch.export.load(tmp_path / "model.pt2").module()
    for found in (map(torch.tensor, session.run(None, {"images": images.numpy()})), program(images=images)):
        torch.testing.assert_close(list(found), wanted, rtol=1e-4, atol=1e-4)

    with pytest.raises(InputError, match="several outputs, which the hls4ml export"):
        firmware_of(results.model(1), problem_of(space).summary)

    output = tmp_path / "predicted.root"
    run_cli("predict", tmp_path / "run", "--round", 1, "--input", tmp_path / "blobs.npz", "--output", output)
    with uproot.open(output) as file:
        side = file["EventTree"][names[1]].array(library="np")
    np.testing.assert_allclose(side[test.indices], wanted[1], atol=1e-5)


class WithTotal(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(1, 6, 8, stride=8)

    def forward(self, coarse):
        fine = self.up(coarse[5][:, None])
        return fine, fine.sum((1, 2, 3))


def test_a_super_resolution_model_may_return_a_tuple(tmp_path):
    space = showers(training={"epochs": 1}, search={"trials": 1}) | {"model": WithTotal}
    results, test = search_serially(space, tmp_path / "run"), splits_of(space).test
    coarse, truth = test.take(np.arange(len(test)))
    with torch.no_grad():
        error = (results.model(0)(coarse)[0] - truth).abs().mean()
    assert results.rounds.test_loss[0] == pytest.approx(float(error), rel=1e-4)
