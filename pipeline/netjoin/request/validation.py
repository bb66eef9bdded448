"""Open a join's two inputs as the type that its metric needs, and check that they are comparable."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from netjoin.errors import InputError, OptionError, format_names
from netjoin.inputs import Openable, Source, check_comparable, open_source
from netjoin.inputs.formats.streams import load_if_stream
from netjoin.inputs.interpretation import apply_normalization, detect_bit_encoding
from netjoin.request.options import Options, validate_normalize
from netjoin.request.plugin_lookup import get_input_type, parse_metric

MAX_DIMENSIONS = 65_536  # the microkernel's 32-bit accumulators could overflow beyond this
_MAX_K = 10_000  # top-k lists are kept sorted, at a cost that grows with k squared
_BIT_ROW_TYPES = "bits", "bit sets"


@dataclass(frozen=True, eq=False)
class InputWrapper(Openable):
    """An input that reinterprets the columns of another input, `data`."""

    data: Any


def open_sides(left: Any, right: Any, arguments: Mapping[str, Any]) -> tuple[Source, Source]:
    """Open both inputs. If `right` is None, return the left source twice, for a self-join."""
    on = arguments["on"]
    right_on = arguments["right_on"]
    normalize = validate_normalize(arguments["normalize"])
    left, right = _load_streams(left, right)
    sides = {"left": (left, on)}
    if right is not None:
        sides["right"] = right, on if right_on is None else right_on
    elif right_on is not None and right_on != on:
        raise InputError("`right_on` needs a right side. To match one column with another, pass the input twice.")

    def open_side(side: str, input_type: str = "vectors") -> Source:
        data, columns = sides[side]
        return apply_normalization(open_source(data, side, columns, input_type), normalize)

    # An input that opens itself may imply a space, which determines how the other one is read.
    sources = {side: open_side(side) for side, (data, _) in sides.items() if isinstance(data, Openable)}
    implied_space = next((source.implied_space for source in sources.values() if source.implied_space), None)
    input_type = implied_space.input_type if implied_space else get_input_type(arguments["metric"])
    for side in sides:
        if side not in sources:
            sources[side] = open_side(side, input_type)
        if sources[side].type_family == "sparse":
            input_type = "sparse"
    if input_type == "sparse" and sources["left"].type_family != "sparse":
        sources["left"] = open_side("left", input_type)
    # If one side has bits, the encoding of the other is unambiguous.
    if any(source.type_family in _BIT_ROW_TYPES for source in sources.values()):
        space = implied_space or parse_metric(arguments["metric"])
        for side, source in sources.items():
            if encoding := detect_bit_encoding(source, space):
                sources[side] = open_side(side, parse_metric(f"{space.name}(encoding={encoding})").input_type)
    return sources["left"], sources.get("right", sources["left"])


def _load_streams(*inputs: Any) -> list[Any]:
    """Read each one-shot stream once, even if it is on both sides, inside shapes, or opened again in another form."""
    loaded: dict[int, Any] = {}

    def load_input(data: Any) -> Any:
        if isinstance(data, InputWrapper):
            return replace(data, data=load_input(data.data))
        if id(data) not in loaded:
            loaded[id(data)] = load_if_stream(data)
        return loaded[id(data)]

    return [*map(load_input, inputs)]


def _describe_columns(source: Source) -> str:
    return format_names(source.on) or "the matrix"


def check_sides(left: Source, right: Source, options: Options) -> None:
    """Check that the sources' types and dimensions suit each other and the metric, and that `k` is within its limit."""
    check_comparable(left, right)
    left_width, right_width = left.vectors.width, right.vectors.width
    if (left_width or not left.vectors.is_ragged) and (
        remedy := options.space.check_dimensions(left_width, right_width)
    ):
        unit = "bytes" if left.type_family == "bits" else "dimensions"
        if left_width == right_width:
            raise InputError(f"The rows ({_describe_columns(left)}) have {left_width} {unit}. {remedy}")
        raise InputError(
            f"The left rows ({_describe_columns(left)}) have {left_width} {unit}, but the right "
            f"rows ({_describe_columns(right)}) have {right_width}. {remedy}"
        )
    if not left.vectors.is_ragged and (left_width or 0) > MAX_DIMENSIONS:
        raise InputError(
            f"The left rows have {left_width:,} dimensions; the limit is {MAX_DIMENSIONS:,}. Reduce them first."
        )
    if options.k and min(options.k, right.row_count) > _MAX_K:
        raise OptionError(f"`k` is {options.k:,}; the limit is {_MAX_K:,}. Use `radius` alone for more matches.")
