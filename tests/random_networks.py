"""Random networks on particles and on images, which join operations in ways that nobody would think of."""

import contextlib
import random

import torch
from torch.nn import functional

SIZES = [1, 2, 3, 8, 9, 17, 20]


def _weights(draw, *shape):
    density = draw.choice([0, 0.1, 0.5, 1, 1, 1])
    return torch.randn(shape) * (torch.rand(shape) < density) / shape[1] ** 0.5


def _linear(draw, x):
    weight = _weights(draw, draw.choice(SIZES), x.shape[2])
    bias = torch.randn(len(weight))
    return lambda x: functional.linear(x, weight, bias)


def _convolution(draw, x):
    weight, stride = _weights(draw, draw.choice(SIZES), x.shape[2], 3), draw.choice([1, 1, 2, 3])
    if draw.random() < 0.3 and x.shape[1] < 20:
        return lambda x: functional.conv_transpose1d(x.mT, weight.transpose(0, 1), None, stride).mT
    return lambda x: functional.conv1d(x.mT, weight, None, stride, 1).mT


def _with_constant(draw, x):
    values = torch.randn([draw.choice([1, length]) for length in x.shape[1:]])
    return draw.choice([lambda x: x + values, lambda x: x * values, lambda x: x.where(values > 0, values)])


def _along_an_axis(draw, x):
    axis, start = draw.choice([1, 2]), draw.randrange(min(x.shape[1:]))
    return draw.choice(
        [
            lambda x: x.softmax(axis),
            lambda x: x - x.mean(axis, keepdim=True),
            lambda x: x * x.amax(axis, keepdim=True).tanh(),
            lambda x: x.mean(axis, keepdim=True),
            lambda x: x.flip(axis),
            lambda x: x.narrow(axis, start, x.shape[axis] - start),
            lambda x: torch.cat([x, x.tanh()], axis),
            lambda x: x.repeat_interleave(2, axis),
            lambda x: x.sort(axis).values,
        ]
    )


def _plain(draw, _):
    return draw.choice(
        [
            torch.relu,
            torch.tanh,
            lambda x: x.mT,
            lambda x: x.mT.reshape(x.shape),
            lambda x: (x @ x.mT).softmax(2) @ x,
            lambda x: (x[:, :, None] - x[:, None]).relu().mean(2),
            lambda x: functional.pad(x, (0, 1, 1, 0), value=0.5),
            lambda x: functional.max_pool1d(x.mT, 3, 2, 1).mT,
        ]
    )


def random_network(seed):
    """Return a function with two outputs, and the shape of its input."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = draw.choice(SIZES[3:]), draw.choice(SIZES[:4])
    steps, x = [], torch.randn(1, *shape)
    for _ in range(draw.randint(2, 8)):
        make = draw.choice(
            [_linear, _linear, _convolution, _with_constant, _along_an_axis, _along_an_axis, _plain]
        )
        steps.append(make(draw, x))
        x = steps[-1](x)
    kept = draw.randrange(len(steps))

    def network(x):
        values, mask = [x], x[..., :1] != 0
        for step in steps:
            x = step(values[-1])
            values.append(x + values[-1] if x.shape == values[-1].shape and len(values) % 2 else x)
        x = x * mask if x.shape[1] == mask.shape[1] else x
        return x.sum(1), values[kept + 1] if seed % 2 else x.amax(1)

    return network, shape


def _image_convolution(draw, x):
    groups = draw.choice([1, 1, x.shape[1]])
    size, stride, dilation = (
        [draw.choice(own) for _ in "yx"] for own in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    weight = _weights(draw, groups * draw.choice([1, 2, 5]), x.shape[1] // groups, *size)
    padding = [draw.randrange(3) for _ in "yx"]
    if draw.random() < 0.3:
        weight = _weights(draw, x.shape[1], draw.choice([1, 3]), *size)
        added = [draw.randrange(step) for step in stride]
        return lambda x: functional.conv_transpose2d(
            x, weight, None, stride, padding, added, groups, dilation
        )
    bias = torch.randn(len(weight))
    return lambda x: functional.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _resizing(draw, _):
    size, stride = ([draw.choice([1, 2, 3]) for _ in "yx"] for _ in range(2))
    window = size, stride, [draw.randint(0, length // 2) for length in size]
    is_ceil, counts_padding = draw.random() < 0.5, draw.random() < 0.5
    shape, mode = [draw.choice(SIZES) for _ in "yx"], draw.choice(["nearest", "nearest-exact", "bilinear"])
    sides, filling = [draw.randrange(3) for _ in range(4)], draw.choice(["reflect", "replicate", "circular"])
    return draw.choice(
        [
            lambda x: functional.max_pool2d(x, *window, 1 + counts_padding, is_ceil),
            lambda x: functional.avg_pool2d(x, *window, is_ceil, counts_padding),
            lambda x: functional.adaptive_avg_pool2d(x, shape),
            lambda x: functional.interpolate(x, shape, mode=mode),
            lambda x: functional.pad(x, sides, filling),
        ]
    )


def _on_pixels(draw, x):
    linear, values = _linear(draw, x[:, :, 0].mT), torch.randn([draw.choice([1, n]) for n in x.shape[1:]])
    return draw.choice(
        [
            torch.relu,
            lambda x: x.mT,
            lambda x: x.transpose(1, 2),
            lambda x: x * values + values,
            lambda x: x.softmax(1),
            lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
            lambda x: torch.cat([x, x.amax(1, keepdim=True)], 1),
            lambda x: linear(x.movedim(1, 3)).movedim(3, 1),
            lambda x: functional.group_norm(x, 1, eps=0.1),
        ]
    )


def random_image_network(seed):
    """Return a function of (events, channels, height, width) with two outputs, and the shape of its input."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = draw.choice(SIZES[:3]), draw.choice(SIZES), draw.choice(SIZES[2:])
    steps, x, count = [], torch.randn(1, *shape), draw.randint(2, 6)
    while len(steps) < count:
        step = draw.choice([_image_convolution, _image_convolution, _resizing, _on_pixels])(draw, x)
        with contextlib.suppress(RuntimeError, ValueError):  # The image is too small for the step.
            if 0 < (result := step(x)).numel() < 4000 and result.isfinite().all():
                steps, x = [*steps, step], result

    def network(x):
        for step in steps:
            before, x = x, step(x)
            x = x + before if x.shape == before.shape else x
        return x.mean((2, 3)), before if seed % 2 else x

    return network, shape
