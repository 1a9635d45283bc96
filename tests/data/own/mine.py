"""A user's own code, as the tests name it."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, channels=4, broken=False):
        from parts import block

        super().__init__()
        self.broken = broken
        self.body = nn.Sequential(block(1, channels), block(channels, channels), nn.Flatten())
        self.head = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, images):
        if self.broken:
            raise ZeroDivisionError("=<script>document.title='broken'</script>")
        return self.head(self.body(images))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(6, 8), nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.first, self.twin = nn.Linear(8, 8), nn.Linear(8, 8)
        self.twin.weight = self.first.weight

    def forward(self, images):
        return self.out(self.twin(self.first(self.encoder(self.embed(images[:, 0])).mean(1)).relu()))


class Upscale(nn.Module):
    def __init__(self, layers=6):
        super().__init__()
        self.up = nn.ConvTranspose2d(1, layers, 8, stride=8)

    def forward(self, coarse):
        return self.up(coarse[5][:, None])


class Stripes(torch.utils.data.Dataset):
    def __init__(self, events=70, keys=("img", "target")):
        self.keys, self.labels = keys, torch.randint(3, (events,))
        self.noise = torch.rand(events, 1, 6, 6)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = 0.3 * self.noise[index]
        image[0, 2 * self.labels[index]] += 1
        pair = (image, 10 * int(self.labels[index]))
        return dict(zip(self.keys, pair, strict=True)) if self.keys else pair


def smooth_loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)


def margin(logits, labels):
    return logits.softmax(1)[torch.arange(len(labels)), labels].mean()


def peak_error(predicted, truth):
    return (predicted - truth).abs().max()
