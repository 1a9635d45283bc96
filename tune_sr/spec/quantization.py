"""Settings of the `quantization` section: as a space writes it, and as one trial gets it."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tune_sr.spec.base import Positive, Section, as_list, fault
from tune_sr.spec.distributions import is_distribution
from tune_sr.support.json_values import Json

MOST_BITS = 24  # a float32 holds every value of this width
LEARNED = "learned"
FLOAT = "float"


def _width(value: Any) -> Any:
    if value == LEARNED or (type(value) is int and 2 <= value <= MOST_BITS):
        return value
    if type(value) is int and value > MOST_BITS:
        raise ValueError(f"the arithmetic holds at most {MOST_BITS} bits exactly, not {value}")
    raise ValueError(f"must be 'learned', or 2 to {MOST_BITS} bits with the sign, but it is {value!r:.60}")


def _width_or_float(value: Any) -> Any:
    return value if value == FLOAT else _width(value)


def bits_shorthand(value: Any) -> Any:
    return {"bits": value} if isinstance(value, int | str) and not isinstance(value, bool) else value


Width = Annotated[int | Literal["learned"], BeforeValidator(_width)]
_Limits = Annotated[
    list[Positive | None], BeforeValidator(as_list, json_schema_input_type=Positive | list[Positive | None])
]


class LayerWidths(Section):
    bits: Width | None = None
    """The width of this layer's weights and of its input."""
    weights: Width | None = None
    activations: Width | None = None
    """The width of this layer's input."""


class Widths(Section):
    """One trial's bit widths, each including the sign bit."""

    bits: Annotated[int | Literal["learned", "float"], BeforeValidator(_width_or_float)] = 8
    """The width of all that no other key sets. `float` leaves the whole round unquantised."""
    weights: Width | None = None
    activations: Width | None = None
    inputs: Width | None = None
    """The width of the first layer's input. Default: that of the activations."""
    layers: dict[
        str,
        Annotated[LayerWidths, BeforeValidator(bits_shorthand, json_schema_input_type=LayerWidths | Width)],
    ] = Field(default_factory=dict)
    """Exceptions, by a layer's name or by a pattern. Of several that fit, the last counts."""

    @property
    def is_learned(self) -> bool:
        """Whether any width is learned."""
        own = [width for layer in self.layers.values() for _, width in layer]
        widths = (self.bits, self.weights, self.activations, self.inputs, *own)
        return self.bits != FLOAT and LEARNED in widths


class Quantization(Section):
    """The keys of `Widths`, where a width may also be a distribution, or a list with one for each round."""

    bits: Any = 8
    weights: Any = None
    activations: Any = None
    inputs: Any = None
    layers: Json = Field(default_factory=dict)
    bops: _Limits | None = None
    """With learned widths: the most bit operations of each round after the first, or null for no limit."""
    target: Literal["hls4ml", "verilog", "vhdl"] | None = None
    """Refuse, before any training, a model that this export target cannot write."""
    clock_period: Positive = 5.0
    """In ns. Verilog and VHDL are pipelined for it, and `latency_cycles` counts its cycles."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(a <= b for a, b in pairwise(filter(None, self.bops or []))):
            raise fault("bops", "each round's limit must be below the last")
        if 0 in _lengths(self._widths):
            raise ValueError("a list of widths is empty. Give one for each round, from round 0 on")
        return self

    @property
    def _widths(self) -> Json:
        given = self.model_dump(exclude={"bops", "target", "clock_period"}, exclude_none=True)
        return {key: value for key, value in given.items() if value != {}}

    @property
    def rounds(self) -> int:
        """The number of rounds after round 0 that this section has values for."""
        return max([len(self.bops or []), *(length - 1 for length in _lengths(self._widths))])

    def of_round(self, number: int) -> Json:
        """Return one round's keys of `Widths`. Their values may still be distributions."""
        return _of_round(self._widths, number)


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and not is_distribution(value)


def _lengths(value: Any) -> list[int]:
    if _is_section(value):
        return [length for item in value.values() for length in _lengths(item)]
    return [len(value)] if isinstance(value, list) else []


def _of_round(value: Any, number: int) -> Any:
    """Pick one round's entry from each list. A list's last entry holds for all later rounds."""
    if _is_section(value):
        return {key: _of_round(item, number) for key, item in value.items()}
    return value[min(number, len(value) - 1)] if isinstance(value, list) else value
