"""Parse and evaluate the expressions of branches in which cuts and weights are written.

Python's parser reads them; nothing is run as code. A missing value is NaN or an empty text. What is computed
from one is missing too, as NULL is in SQL, and a cut keeps no event for which it is missing.
"""

import ast
import functools
import keyword
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tune_sr.errors import InputError, suggest

_MOST_CHARACTERS = 4000
# Python has no "not" that binds as tightly as C's !, so the otherwise useless ~+ stands in for it.
_FROM_ROOT = {"&&": " and ", "||": " or ", "!": "~+", "^": "**", "TMath::": "", "std::": "", "np.": ""}
_TOKENS = re.compile(
    r"""`[^`]+`|"[^"]*"|'[^']*'|&&|\|\||!(?!=)|\^|\b(?:TMath::|std::|np\.)|(?P<name>(?<!\w)[^\W\d][\w.]*)"""
)
_KEYWORDS = set(keyword.kwlist) - {"and", "or", "not", "in", "True", "False"}
_CONSTANTS = {"pi": math.pi, "true": True, "false": False}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "log10", "log1p", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "sign")},
    **{"fabs": np.abs, "min": np.minimum, "max": np.maximum, "atan2": np.arctan2, "atan": np.arctan},
    **{"pow": np.float_power, "power": np.float_power, "isnan": np.isnan, "isfinite": np.isfinite},
}


def _is_missing(values: Any) -> Any:
    return np.equal(values, "") if np.asarray(values).dtype.kind == "U" else np.not_equal(values, values)


def _missing_where(is_missing: Any, values: Any) -> Any:
    return np.where(is_missing, np.nan, values) if np.any(is_missing) else values


def _on_known(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function, whose result is missing wherever one of its arguments is."""
    return _missing_where(functools.reduce(np.logical_or, map(_is_missing, values)), function(*values))


def _not(values: Any) -> Any:
    return _on_known(np.logical_not, values)


def _and(left: Any, right: Any) -> Any:
    """Return the logical and. One false side makes it false, even if the other is missing."""
    return np.where(np.equal(left, 0) | np.equal(right, 0), False, _on_known(np.logical_and, left, right))


def _or(left: Any, right: Any) -> Any:
    return _not(_and(_not(left), _not(right)))


def _on_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_whole_numbers(*values: Any) -> Any:
        known = [np.where(_is_missing(value), 0, value) for value in values]
        if any(np.any(np.mod(value, 1)) for value in known):
            raise TypeError
        return function(*(value.astype(np.int64) for value in known))

    return functools.partial(_on_known, on_whole_numbers)


def _bit_and(left: Any, right: Any) -> Any:
    return np.where(np.equal(left, 0) | np.equal(right, 0), 0, _on_bits(np.bitwise_and)(left, right))


def _bit_or(left: Any, right: Any) -> Any:
    """Return the bitwise or. Between two flags, a set one decides it even if the other is missing."""
    bits = _on_bits(np.bitwise_or)(left, right)
    are_flags = np.ndim(left) and np.ndim(right)
    return np.where(_is_missing(bits) & (np.fmax(left, right) == 1), 1, bits) if are_flags else bits


def _negated_flags(values: Any) -> Any:
    """Apply ~ to zeros and ones. Refuse other numbers, where it could mean "not" or flipped bits."""
    if not np.all(np.isin(values, (0, 1)) | _is_missing(values)):
        raise TypeError
    return _not(values)


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.true_divide},
    **{
        ast.FloorDiv: np.floor_divide,
        ast.Mod: np.mod,
        ast.Pow: functools.partial(_on_known, np.float_power),
        ast.RShift: _on_bits(np.right_shift),
        ast.LShift: _on_bits(np.left_shift),
    },
    **{ast.BitAnd: _bit_and, ast.BitOr: _bit_or, ast.And: _and, ast.Or: _or},
    **{ast.USub: np.negative, ast.UAdd: np.positive, ast.Not: _not, ast.Invert: _negated_flags},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal},
    **{ast.Gt: np.greater, ast.GtE: np.greater_equal, ast.In: np.isin},
    ast.NotIn: functools.partial(np.isin, invert=True),
}

Columns = Mapping[str, np.ndarray]


class Expression:
    def __init__(self, text: str, key: str) -> None:
        self._key = key
        self._quoted: dict[str, str] = {}  # maps a stand-in identifier to a name that Python cannot parse
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"{key}: over the limit of {_MOST_CHARACTERS:,} characters.")
        try:
            self._source = " ".join(_TOKENS.sub(self._as_python, text).splitlines()).strip()
            self._root = ast.parse(self._source, mode="eval").body
            self.names: list[str] = []
            self._value(self._root, None)
        except (SyntaxError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise InputError(
                f"{key}: cannot read {text!r:.80} ({cause}). Write as in: pt > 20 and abs(eta) < 2."
            ) from None

    def _as_python(self, match: re.Match[str]) -> str:
        name = match["name"] or ""  # Python would refuse the name lambda, and turn µ into another letter
        if match[0].startswith("`") or not name.isascii() or not _KEYWORDS.isdisjoint(name.split(".")):
            self._quoted[f"quoted_{len(self._quoted)}_"] = match[0].strip("`")
            return list(self._quoted)[-1]
        return _FROM_ROOT.get(match[0], match[0])

    def __call__(self, columns: Columns) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                return np.asarray(self._value(self._root, columns))
        except (TypeError, OverflowError):
            raise InputError(
                f"{self._key}: an operation does not suit its values. Texts can only be compared with texts, "
                "& and | join whole numbers or comparisons in brackets, and ~ negates 0 and 1."
            ) from None

    def _value(self, node: ast.expr, columns: Columns | None) -> Any:
        """Evaluate a node. Without `columns`, only validate it and collect the branches' names."""

        def apply(function: Callable[..., Any], *operands: ast.expr) -> Any:
            values = [self._value(operand, columns) for operand in operands]
            return None if columns is None else function(*map(_without_flags, values))

        match node:
            case ast.Constant(int() | float() | str()):
                return node.value
            case ast.Name() | ast.Attribute():
                return self._named(node, columns)
            case ast.UnaryOp(ast.Invert(), ast.UnaryOp(ast.UAdd(), operand)):
                return apply(_not, operand)
            case ast.UnaryOp(ast.Invert(), ast.Constant() | ast.BinOp(op=ast.LShift()) as mask):
                return apply(_on_bits(np.invert), mask)
            case ast.UnaryOp(operator, operand):
                return apply(_OPERATORS[type(operator)], operand)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return apply(_OPERATORS[type(operator)], left, right)
            case ast.BoolOp(operator, operands):
                return apply(lambda *values: functools.reduce(_OPERATORS[type(operator)], values), *operands)
            case ast.Compare(left, operators, others) if all(type(one) in _OPERATORS for one in operators):
                if any(map(self._is_bare_bit_operation, (left, *others))):
                    raise InputError(
                        f"{self._key}: & or | beside a comparison is ambiguous. Write 'and' and 'or', "
                        "or add brackets."
                    )
                return apply(functools.partial(_compared, operators), left, *others)
            case ast.Tuple(items) | ast.List(items):
                return apply(lambda *values: list(values), *items)
            case ast.Call(ast.Name(name), arguments, []):
                return apply(self._function(name, len(arguments)), *arguments)
        raise self._unsupported(node)

    def _is_bare_bit_operation(self, node: ast.expr) -> bool:
        """Return whether a node is & or | without brackets. Python and C bind those differently."""
        if not isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr):
            return False
        source = self._source.encode()
        before, after = source[: node.col_offset].rstrip(), source[node.end_col_offset :].lstrip()
        return not (before.endswith(b"(") and after.startswith(b")"))

    def _unsupported(self, node: ast.expr) -> InputError:
        return InputError(
            f"{self._key}: {ast.unparse(node)!r:.80} is not allowed. Use branches with one value for each "
            "event, numbers, arithmetic, comparisons, and, or, not, and functions such as abs."
        )

    def _function(self, name: str, arguments: int) -> Callable[..., Any]:
        function: Any = _FUNCTIONS.get(name.lower())
        if function is None:
            raise InputError(f"{self._key}: there is no function '{name}'. {suggest(name, _FUNCTIONS)}")
        if function.nin != arguments:
            raise InputError(f"{self._key}: {name} takes {function.nin} arguments, not {arguments}.")
        return function if function in (np.isnan, np.isfinite) else functools.partial(_on_known, function)

    def _named(self, node: ast.expr, columns: Columns | None) -> Any:
        name = ast.unparse(node)
        if not re.fullmatch(r"[\w.]+", name):
            raise self._unsupported(node)
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        name = self._quoted.get(name, name)
        if columns is None and name not in self.names:
            self.names.append(name)
        return None if columns is None else columns[name]


def _without_flags(value: Any) -> Any:
    """Convert booleans to 0 and 1, so that (a > 0) + (b > 0) >= 2 counts as expected."""
    return value.astype(np.int64) if getattr(value, "dtype", None) == np.dtype(bool) else value


def _as_typed(values: Any, beside: Any) -> Any:
    """Undo float32's rounding, so that a branch which holds 0.1 equals the 0.1 that it is compared with."""
    for number in beside if isinstance(beside, list) else [beside]:
        if isinstance(number, float) and isinstance(values, np.ndarray) and not number.is_integer():
            values = np.where(values == float(np.float32(number)), number, values)
    return values


def _comparison(operator: ast.cmpop, left: Any, right: Any) -> Any:
    """Compare two sides. Comparing with "" asks whether a text is missing, so the answer to that is known."""
    result = _OPERATORS[type(operator)](_as_typed(left, right), _as_typed(right, left))
    sides = [left, *(right if isinstance(right, list) else [right])]
    if any(isinstance(side, str) and not side for side in sides):
        return result
    return _missing_where(functools.reduce(np.logical_or, map(_is_missing, sides)), result)


def _compared(operators: list[ast.cmpop], *values: Any) -> Any:
    """Evaluate a chain of comparisons: a < b < c is a < b and b < c."""
    return functools.reduce(_and, map(_comparison, operators, values, values[1:]))
