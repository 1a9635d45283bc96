"""Compression for stacks, in which several trials of one shape take each step together."""

from typing import Any

from tune_sr.compression.fixed_point.training import FixedPoint
from tune_sr.compression.gradual import GradualPruning
from tune_sr.compression.masks import Masking
from tune_sr.compression.method import Method
from tune_sr.compression.stacked.fixed_point import StackedFixedPoint
from tune_sr.compression.stacked.masks import StackedMasking
from tune_sr.compression.stacked.method import StackedMethod

# By the method's exact class. A trial with any other method, a subclass too, trains alone.
STACKED: dict[type[Method], type[StackedMethod[Any]]] = {
    Masking: StackedMasking,
    GradualPruning: StackedMasking,
    FixedPoint: StackedFixedPoint,
}
