"""The gates of the Verilog target, against NumPy on every value of their inputs."""

import itertools

import numpy as np
import pytest

from tune_sr.export.targets.verilog import signals
from tune_sr.export.targets.verilog.signals import Signal
from tune_sr.export.targets.verilog.steps import StepFunction
from tune_sr.export.targets.verilog.tables import stepped


def computed(build, ranges, points=None):
    """Return the values of some inputs, and what the gates make of them."""
    inputs = [Signal.new(*one) for one in ranges]
    logic = signals.logic_of(inputs, [build(*inputs)])
    if points is None:
        points = list(itertools.product(*(np.arange(low, high + step, step) for low, high, step in ranges)))
    points = np.array(points, float).reshape(len(points), -1)
    return points.T, logic.predict(points, n_threads=1)[:, 0]


def some_range(generator, most_bits=7):
    bits, step = generator.integers(1, most_bits + 1), 2.0 ** generator.integers(-4, 2)
    low = -(2 ** (bits - 1)) * generator.integers(2)
    return low * step, (low + 2**bits - 1) * step, step


def some_offset(generator):
    return float(generator.integers(-40, 40) * 2.0 ** generator.integers(-6, 1) * generator.integers(2))


def some_bounds(generator):
    size = 2.0 ** generator.integers(0, 5)
    return -size * generator.integers(2) if size > 1 else -1.0, size - 1


@pytest.mark.parametrize("seed", range(4))
def test_rounding_ties_to_even_and_saturates(seed):
    generator = np.random.default_rng(seed)
    for _ in range(100):
        given, offset, bounds = some_range(generator), some_offset(generator), some_bounds(generator)
        sign = float(generator.choice([-1, 1]))
        (x,), found = computed(lambda one: signals.rounded(one * sign + offset, *bounds), [given])  # noqa: B023
        assert (found == np.rint(np.clip(x * sign + offset, *bounds))).all(), (given, sign, offset, bounds)


@pytest.mark.parametrize(
    ("gate", "function"),
    [
        (signals.larger, np.maximum),
        (signals.smaller, np.minimum),
        (signals.product, np.multiply),
        (lambda x, y: signals.chosen(signals.is_negative(x), y, x), lambda x, y: np.where(x < 0, y, x)),
        (lambda x, y: signals.chosen(signals.is_nonzero(x), y, Signal()), lambda x, y: (x != 0) * y),
        (lambda x, y: signals.larger(x + y, Signal(None, 0.75)), lambda x, y: np.maximum(x + y, 0.75)),
        (
            lambda x, y: signals.smaller(signals.relu(x - y), Signal(None, 6)),
            lambda x, y: np.clip(x - y, 0, 6),
        ),
    ],
)
def test_operations_on_two_signals_are_exact(gate, function):
    generator = np.random.default_rng(0)
    for _ in range(60):
        ranges, (a, b) = [some_range(generator, 5) for _ in "xy"], (some_offset(generator) for _ in "xy")
        sign = float(generator.choice([-1, 1]))
        (x, y), found = computed(lambda x, y: gate(x * sign + a, y + b), ranges)  # noqa: B023
        assert (found == function(x * sign + a, y + b)).all(), (ranges, sign, a, b)


def test_a_constant_may_have_more_bits_than_a_float32():
    for offset in (2.0**30 + 1, -(2.0**33) + 2**-7, 1234567.890625 + 2.0**-20):
        (x,), found = computed(lambda one: one + offset, [(-(2**31), 2**31 - 1, 1)], [-(2**31), -1, 0, 77])  # noqa: B023
        assert (found == x + offset).all()


def test_long_division_rounds_as_a_quotient_in_floating_point_does():
    generator = np.random.default_rng(0)
    for _ in range(80):
        ranges, offset, bounds = (
            [some_range(generator, 8), (0, 15, 1)],
            some_offset(generator),
            some_bounds(generator),
        )
        (x, y), found = computed(lambda x, y: signals.rounded_quotient(x + offset, y + 1, *bounds), ranges)  # noqa: B023
        assert (found == np.rint(np.clip((x + offset) / (y + 1), *bounds))).all(), (ranges, offset, bounds)


FUNCTIONS = {
    "logarithm": lambda x, scale: 3 * np.sign(x) * np.log1p(np.abs(x) / scale) - 4.2,
    "line": lambda x, scale: 7.3 * x / scale + 0.37,
    "falling line": lambda x, scale: -x / scale / 3 + 0.2,
    "bump": lambda x, scale: 9 * np.exp(-(((x - scale) / scale) ** 2)),
    "threshold": lambda x, scale: 1.0 * (x > scale),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("bounds", [(0, 255), (-(2**15), 2**15 - 1), (-(2**31), 2**31 - 1), (0, 2**32 - 1)])
def test_a_step_function_is_exact_on_both_sides_of_each_step(name, bounds):
    for scale in (0.7, 13.0, 900.0, 3e5):

        def levels(x, scale=scale):
            return np.rint(np.clip(FUNCTIONS[name](x.astype(float), scale), -16, 15))

        function = StepFunction.of(levels, *bounds)
        powers = 2 ** np.arange(33)
        edges = np.concatenate([function.breaks, powers, -powers, [0], bounds])
        points = np.concatenate(
            [edges - 1, edges, np.random.default_rng(0).integers(-5 * scale, 5 * scale, 500)]
        )
        build = lambda key, function=function: stepped(key, Signal(), [function])  # noqa: E731
        (x,), found = computed(build, [(*bounds, 1)], points.clip(*bounds))
        assert (found == levels(x)).all(), scale


@pytest.mark.parametrize(
    "function", [lambda x, n: x / np.sqrt(n + 1e-6) / 9, lambda x, n: np.cos(x / 40) * n]
)
def test_a_step_function_may_have_a_second_narrow_variable(function):
    def levels(x, n):
        return np.rint(np.clip(function(x, n), -8, 7))

    functions = [StepFunction.of(lambda x, n=n: levels(x, n), -256, 255) for n in range(8)]
    (x, n), found = computed(lambda x, n: stepped(x, n, functions), [(-256, 255, 1), (0, 7, 1)])
    assert (found == levels(x, n)).all()
