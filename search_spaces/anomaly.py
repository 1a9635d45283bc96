"""An autoencoder that learns to rebuild background jets. A jet that it rebuilds badly is an anomaly."""

import torch
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self, width=64, latent=6):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, latent))
        self.decoder = nn.Sequential(nn.Linear(latent, width), nn.ReLU(), nn.Linear(width, 32))

    def forward(self, part_pt, part_eta, part_phi):
        size = (part_pt / 100).sqrt()  # so that hard particles count most, and padding not at all
        jet = torch.cat([size * (part_eta / 25).tanh(), size * (part_phi / 25).tanh()], dim=1)
        error = (self.decoder(self.encoder(jet)) - jet).square().mean(1)
        # The first output is scored as the logit of the second class, `signal`. The others are exported too.
        return {"score": (error + 1e-6).log(), "error": error}


def step(model, batch):
    weights = batch.weights * (batch.targets == 0)  # the classes are sorted by name, so 0 is `background`
    return (model(batch.inputs)["error"] * weights).sum() / weights.sum().clamp(min=1e-6)
