"""Users' training steps, and models for them, as the tests name them."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss


def plain(model, batch):
    return (cross_entropy(model(batch.inputs), batch.targets, reduction="none") * batch.weights).mean()


def with_terms(model, batch, strength):
    logits = model(batch.inputs)
    fit, size = cross_entropy(logits, batch.targets), logits.square().mean()
    terms = {"loss": fit + strength * size, "fit": fit, "size": size, "seconds": 7}
    terms["label"] = batch.targets.float().mean()
    return terms | ({"short": len(logits)} if len(logits) < 16 else {})


class Variational(nn.Module):
    """Only the step calls the layers `spread` and `decoder`."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.ReLU(), nn.Linear(16, 12), nn.ReLU())
        self.mean, self.spread = nn.Linear(12, 3), nn.Linear(12, 3)
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 36))

    def forward(self, images):
        hidden = self.trunk(images)
        return (self.mean(hidden), "in training") if self.training else self.mean(hidden)


class Evidence(nn.Module):
    """It has a parameter, a count and random numbers, all of which a resumed trial must continue."""

    def __init__(self, strength=0.1):
        super().__init__()
        self.log_scale, self.strength, self.steps = nn.Parameter(torch.zeros(())), strength, 0

    def forward(self, model, batch):
        self.steps += 1
        logits, _ = model(batch.inputs)
        drawn = logits + torch.randn_like(logits) * model.spread(model.trunk(batch.inputs)).sigmoid()
        error = mse_loss(model.decoder(drawn), batch.inputs.flatten(1))
        penalty = self.strength * min(1, self.steps / 9) * (error / self.log_scale.exp() + self.log_scale)
        return {"loss": cross_entropy(logits, batch.targets) + penalty, "scale": self.log_scale.exp()}


def first_class_only(model, batch):
    return model(batch.inputs)[:, 0].sum() / len(batch.targets)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, b, a):
        return self.layer(torch.stack([a, 2 * b], 1).flatten(1))[:, 0]


def any_unpacking(model, batch):
    inputs = batch.inputs
    outputs = [model(inputs), model(*inputs), model(**inputs), model(inputs["b"], inputs["a"])]
    assert all(torch.equal(outputs[0], output) for output in outputs)
    assert outputs[0].shape == batch.targets.shape
    return mse_loss(outputs[0], batch.targets)


def bypassing(model, batch):
    return mse_loss(
        model.layer(torch.stack([batch.inputs["a"], 2 * batch.inputs["b"]], 1).flatten(1))[:, 0],
        batch.targets,
    )


def broadcasting(model, batch):
    return mse_loss(model(batch.inputs)[:, None], batch.targets)


def forgetful(model, batch):
    plain(model, batch)


def unreduced(model, batch):
    return cross_entropy(model(batch.inputs), batch.targets, reduction="none")


def with_vector(model, batch):
    return {"loss": plain(model, batch), "each": unreduced(model, batch)}


def detached(model, batch):
    return plain(model, batch).detach()


ADVERSARY = nn.Linear(3, 1)


def with_stray_network(model, batch):
    return plain(model, batch) - ADVERSARY(model(batch.inputs)).mean()


def with_mass(model, batch):
    """The files' `mass` is 100 times their `a`."""
    torch.testing.assert_close(batch.extras["mass"], 100 * batch.inputs[:, 0].flatten())
    terms = {name.split()[0]: values.double().mean() for name, values in batch.extras.items()}
    return {"loss": plain(model, batch), **terms}


def heavy_logit(output, target, extras):
    return output[extras["mass"] > 0, 1].mean()


class Heads(nn.Module):
    def __init__(self, outputs=3, form="tuple"):
        super().__init__()
        self.form = form
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU())
        self.head, self.side = nn.Linear(8, outputs), nn.Linear(8, 2)

    def forward(self, images):
        hidden = self.trunk(images)
        if self.form == "dict":
            return {"main": self.head(hidden), "images": self.side(hidden), "penalty": self.side.bias.sum()}
        return self.head(hidden), self.side(hidden), None, [hidden]


class Alike(nn.Module):
    """It has Lightning's methods, without Lightning."""

    def __init__(self, monitor="val_size", optimizers=1):
        super().__init__()
        self.monitor, self.optimizers = monitor, optimizers
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        images, labels = (batch["img"], batch["target"] // 10) if isinstance(batch, dict) else batch
        self.log("label", labels.float().mean())
        return cross_entropy(self(images), labels)

    def validation_step(self, batch, batch_idx):
        self.log("val_size", self(batch["img"] if isinstance(batch, dict) else batch[0]).square().mean())

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(self.parameters(), 0.25) for _ in range(self.optimizers)]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], factor=0.5, patience=0)
        return optimizers, [{"scheduler": plateau, "monitor": self.monitor}]
