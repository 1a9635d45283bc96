"""Networks for particles and for images, written in the ways that their authors write them.

Those in `SETS` take (events, particles, 4), with zeros as padding.
Those in `IMAGES` take (events, 3, 10, 12).
"""

import math

import torch
from torch import nn
from torch.nn import functional

PARTICLES = 20


class Applied(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def deep_sets(x, phi, context, rho):
    mask = (x.abs().sum(-1, keepdim=True) != 0).float()
    hidden = phi(x) * mask
    mean = hidden.sum(1) / mask.sum(1).clamp(min=1)
    hidden = context(torch.cat([hidden, mean[:, None].expand_as(hidden)], -1)).tanh()
    largest = hidden.masked_fill(mask == 0, -1e9).max(1).values.clamp(min=-1)
    return rho(torch.cat([largest, hidden.mean(1), hidden.std(1)], 1)), hidden[:, :, 0]


def counted(x, phi, rho):
    """The mask comes from the number of particles, and the particles pass the layers as one long batch."""
    count = (x != 0).any(-1).sum(1)
    hidden = phi(x.flatten(0, 1)).view(len(x), x.shape[1], -1)
    hidden[~(torch.arange(x.shape[1]) < count[:, None])] = 0
    return rho(hidden.sum(1))


def point_net(x, first, norm, second, score):
    hidden = second(norm(first(x.transpose(1, 2))).relu())
    weights = score(hidden.mT).squeeze(-1).masked_fill(x[..., 0] == 0, -1e4).softmax(1)
    return torch.einsum("bn,bcn->bc", weights, hidden) + functional.adaptive_max_pool1d(hidden, 1)[..., 0]


def transformer(x, embed, encoder, head):
    is_padding = (x == 0).all(-1)
    is_padding[:, 0] = False
    hidden = encoder(embed(x), src_key_padding_mask=is_padding)
    return head((hidden * ~is_padding[..., None]).sum(1))


def class_token(x, embed, kinds, layer, head):
    """The sequence comes first, and the token is the first row of the embedding."""
    hidden = embed(x) + kinds((x[..., 3].abs() * 2).long().clamp(max=4))
    hidden = torch.cat([kinds.weight[0].expand(1, len(x), -1), hidden.transpose(0, 1)])
    is_padding = functional.pad(x[..., 0] == 0, (1, 0))
    return head(layer(hidden, src_key_padding_mask=is_padding)[0])


def learned_queries(x, embed, queries, decoder):
    """The queries attend to each other, which no input changes, and then to the particles."""
    return decoder(queries.weight.expand(len(x), -1, -1), embed(x), memory_key_padding_mask=x[..., 0] == 0)


def pair_attention(x, embed, pairs, attention, norm):
    """Features of each pair of particles bias the attention, as in the Particle Transformer."""
    eta, phi = x[..., 1], x[..., 2]
    turn = (phi[:, :, None] - phi[:, None] + math.pi) % (2 * math.pi) - math.pi
    features = torch.stack([torch.hypot(eta[:, :, None] - eta[:, None], turn), turn.cos()], 1)
    hidden = norm(embed(x))
    mixed, weights = attention(hidden, hidden, hidden, attn_mask=pairs(features).flatten(0, 1))
    return mixed.mean(1), weights[:, 0]


def causal(x, project):
    query, key, value = project(x).view(len(x), -1, 3, 2, 3).permute(2, 0, 3, 1, 4)
    masked = functional.scaled_dot_product_attention(query, key, value, (x[:, None, None, :, 0] != 0))
    return masked + functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def interactions(x, edge, node):
    ours, theirs = torch.broadcast_tensors(x[:, :, None], x[:, None])
    mask = (x[..., :1] > 0) & ~(x[..., 1:2] > 1) | (x[..., 2:3] > 1)
    messages = (edge(torch.cat([ours, theirs], -1)) * mask[:, None]).sum(2)
    return node(torch.cat([x, messages], -1)).sum(1)


def edge_convolution(x, layer):
    """Neighbours are found and gathered as in ParticleNet."""
    events, count, _ = x.shape
    nearest = torch.cdist(x[..., 1:3], x[..., 1:3]).topk(4, largest=False).indices[:, :, 1:]
    flat = (nearest + torch.arange(events).view(-1, 1, 1) * count).view(-1)
    neighbours = x.reshape(-1, 4)[flat, :].view(events, count, 3, 4)
    edges = torch.cat([x[:, :, None].expand_as(neighbours), neighbours], -1)
    return layer(edges.permute(0, 3, 1, 2)).relu().mean(-1).sum(-1)


def leading(x, head):
    order = x[..., 0].argsort(dim=1, descending=True, stable=True)[:, :2]
    hardest = x[torch.arange(len(x)), x[..., 1].argmax(1)]
    return head(x.gather(1, order[..., None].expand(-1, -1, 4)).flatten(1)) + hardest


def selected(x, phi, norm):
    """Only the real particles pass the layers, and a fixed graph joins neighbouring ones."""
    mask = x[..., 0] != 0
    x = x.clone()
    x[x > 1] = x[x > 1].log()
    hidden = x.new_zeros(*mask.shape, 5)
    hidden[mask] = norm(phi(x[mask]))
    hidden[:, [0, 2]] = hidden[:, [2, 0]]
    return x.new_zeros(len(x), 4, 5).index_add(1, torch.arange(x.shape[1]) % 4, hidden)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 12, **options)


SETS = {
    "deep sets": lambda: Applied(deep_sets, mlp(4, 18, 9), nn.Linear(18, 5), mlp(15, 8, 3)),
    "counted": lambda: Applied(counted, mlp(4, 8, 6), nn.Linear(6, 2)),
    "point net": lambda: Applied(
        point_net, nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8), nn.Conv1d(8, 6, 1), nn.Linear(6, 1)
    ),
    "transformer": lambda: Applied(
        transformer,
        nn.Linear(4, 8),
        nn.TransformerEncoder(encoder_layer(batch_first=True), 2),
        nn.Linear(8, 3),
    ),
    "class token": lambda: Applied(
        class_token,
        *(nn.Linear(4, 8), nn.Embedding(5, 8), encoder_layer(norm_first=True, activation="gelu")),
        nn.Linear(8, 3),
    ),
    "pair attention": lambda: Applied(
        pair_attention,
        *(nn.Linear(4, 6), nn.Conv2d(2, 2, 1), nn.MultiheadAttention(6, 2, batch_first=True), nn.RMSNorm(6)),
    ),
    "causal": lambda: Applied(causal, nn.Linear(4, 18)),
    "interactions": lambda: Applied(interactions, mlp(8, 6, 3), nn.Linear(7, 2)),
    "edge convolution": lambda: Applied(edge_convolution, nn.Conv2d(8, 5, 1)),
    "selected": lambda: Applied(selected, mlp(4, 6, 5), nn.BatchNorm1d(5)),
    "leading": lambda: Applied(leading, nn.Linear(8, 4)),
    "learned queries": lambda: Applied(
        learned_queries,
        *(nn.Linear(4, 6), nn.Embedding(2, 6), nn.TransformerDecoderLayer(6, 2, 8, batch_first=True)),
    ),
}


def residual(x, stem, first, norm, second, shortcut, excite, head):
    hidden = stem(x).relu()
    hidden = (second(norm(first(hidden)).relu()) + shortcut(hidden)).relu()
    hidden = hidden * excite(hidden.mean((2, 3))).sigmoid()[..., None, None]
    return head(functional.max_pool2d(hidden, 2).flatten(1))


def u_net(x, down, up, norm, last):
    coarse = down(functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False)).tanh()
    ways = [functional.interpolate(coarse, x.shape[2:], mode=mode) for mode in ("nearest", "bilinear")]
    return last(torch.cat([x, *ways, norm(up(coarse)), functional.pixel_shuffle(coarse, 2)], 1))


IMAGES = {
    "residual": lambda: Applied(
        residual,
        *(nn.Conv2d(3, 5, 3, padding=1), nn.Conv2d(5, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6)),
        *(
            nn.Conv2d(6, 6, 3, padding="same", groups=6),
            nn.Conv2d(5, 6, 1, 2),
            nn.Linear(6, 6),
            nn.Linear(36, 3),
        ),
    ),
    "u-net": lambda: Applied(
        u_net,
        *(nn.Conv2d(3, 4, 3, padding=2, dilation=2), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2)),
        *(nn.GroupNorm(2, 4), nn.Conv2d(16, 2, (1, 3), padding=(0, 1), padding_mode="circular")),
    ),
    "waveform": lambda: nn.Sequential(
        *(nn.Flatten(2), nn.Conv1d(3, 4, 5, 3, 2, padding_mode="reflect"), nn.InstanceNorm1d(4, affine=True)),
        *(nn.MaxPool1d(3, 2, 1, ceil_mode=True), nn.ConvTranspose1d(4, 2, 4, 3), nn.ConstantPad1d(1, 0.5)),
        *(nn.AdaptiveAvgPool1d(5), nn.Conv1d(2, 3, 3), nn.LogSoftmax(1)),
    ),
    "volume": lambda: nn.Sequential(
        *(
            nn.Unflatten(1, (1, 3)),
            nn.Conv3d(1, 2, 3, (1, 2, 3), 1),
            nn.MaxPool3d(2, 1),
            nn.AvgPool3d((1, 2, 1)),
        ),
        *(nn.Flatten(), nn.Linear(24, 2)),
    ),
    "decoder": lambda: nn.Sequential(
        *(nn.Flatten(), nn.Linear(360, 18), nn.Unflatten(1, (2, 3, 3)), nn.ConvTranspose2d(2, 1, 4, 2)),
        nn.LayerNorm([8, 8]),
    ),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.GRU(6, 3, batch_first=True)

    def forward(self, images):
        return self.rows(images[:, 0])[0][:, -1]


class HotPixels(nn.Module):
    """Convolutions on 6 × 6 images, and a mean over the pixels above a threshold."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(1, 3, 3, 2, 1), nn.ConvTranspose2d(3, 3, 2, 2)
        self.mix, self.each, self.head = nn.Conv2d(3, 3, 3, padding=1), nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, images):
        hidden = self.mix(self.up(self.down(images.abs().log1p()).relu())).relu()
        pixels = torch.cat([functional.avg_pool2d(hidden, 3, 1, 1), images.float()], 1).flatten(2).mT
        is_hot = images.flatten(1)[..., None] > 0.5
        return self.head((self.each(pixels).relu() * is_hot).sum(1) / is_hot.sum(1).clamp(min=1))
