"""Train a user's loss or step that has parameters or other state of its own.

That state is kept on the model that it was trained with. So it goes wherever the weights go: into
checkpoints, into validation, and into the next round, where it is rewound if they are.
"""

import copy

from torch import nn

from tune_sr.compression.attributes import load_attributes, save_attributes
from tune_sr.compression.parts import IN_EVAL_MODE, mark_eval_modes, mark_frozen
from tune_sr.compression.state import TRAINED_LOSS
from tune_sr.models.losses import EventLoss, ModelWithLoss
from tune_sr.spec.functions import UserFunction, arguments_of, name_of
from tune_sr.support.nested import map_tensors

_SETTING = "_tune_sr_loss_setting"  # marks a trainable loss, and holds its name and arguments in the space


def make_trainable(loss: nn.Module, setting: str | UserFunction, model: nn.Module) -> None:
    """Prepare a newly made loss for training, and load the state that it has reached with this model.

    A loss with other arguments gets only the trained parameters, since the rest would undo its arguments.
    """
    name, arguments = name_of(setting), arguments_of(setting)
    vars(loss)[_SETTING] = {"name": name, "arguments": arguments}
    mark_eval_modes(loss)
    for module in loss.modules():
        if IN_EVAL_MODE in vars(module):  # a fixed network, as in a perceptual loss
            module.requires_grad_(False)
    mark_frozen(loss)
    trained = vars(model).get(TRAINED_LOSS)
    if not trained or trained["name"] != name:
        return
    state = trained["state"]
    if trained.get("arguments", {}) == arguments:
        loss.load_state_dict(state, strict=False)
        load_attributes(loss, trained["attributes"])
        return
    shapes = {key: value.shape for key, value in loss.named_parameters() if value.requires_grad}
    fitting = {key: value for key, value in state.items() if key in shapes and value.shape == shapes[key]}
    loss.load_state_dict(fitting, strict=False)


def own_losses(trainee: ModelWithLoss) -> list[nn.Module]:
    """Return the user's loss or step in a list, which is empty unless that is a module to be trained."""
    functions = [child.function if isinstance(child, EventLoss) else child for child in trainee.children()]
    return [loss for loss in functions if isinstance(loss, nn.Module) and _SETTING in vars(loss)]


def loss_parameters(trainee: ModelWithLoss) -> list[nn.Parameter]:
    """Return the loss's own trainable parameters."""
    return [value for loss in own_losses(trainee) for value in loss.parameters() if value.requires_grad]


def keep_trained_loss(trainee: ModelWithLoss) -> None:
    """Copy the loss's present state onto the model, without the frozen parameters."""
    for loss in own_losses(trainee):
        frozen = {name for name, value in loss.named_parameters() if not value.requires_grad}
        state = {name: value for name, value in loss.state_dict().items() if name not in frozen}
        kept = vars(loss)[_SETTING] | {"state": state, "attributes": save_attributes(loss)}
        vars(trainee.model)[TRAINED_LOSS] = copy.deepcopy(map_tensors(kept, lambda tensor: tensor.cpu()))


def share_trained_loss(source: nn.Module, target: nn.Module) -> None:
    """Let another model, such as the baseline, be scored with the loss that was trained with `source`."""
    if TRAINED_LOSS in vars(source):
        vars(target)[TRAINED_LOSS] = vars(source)[TRAINED_LOSS]
