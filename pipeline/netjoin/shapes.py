"""Lines, segments, flats and balls: inputs whose rows are joined with the points of the other side."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from netjoin.errors import OptionError
from netjoin.inputs import Source
from netjoin.inputs.shapes import open_shapes
from netjoin.request.plugin_lookup import parse_call
from netjoin.request.validation import InputWrapper

type Columns = Any  # the name of a vector column, or a list of names of numeric columns


@dataclass(frozen=True, eq=False)
class Shape(InputWrapper):
    """An input, `data`, whose rows are shapes. A subclass's fields name the columns that define them."""

    def open_source(self, side: str, on: list[str] | None) -> Source:
        """Open the shapes' columns. `on` is ignored: it applies to the points."""
        roles = {role: getattr(self, role) for role in _get_roles(type(self))}
        for role, names in roles.items():
            if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
                roles[role] = list(names)
            elif isinstance(names, str):
                roles[role] = [names]
            elif not (names is None and role == "point" and isinstance(self, Lines)):
                raise OptionError(
                    f"`{role}` of {type(self).__name__} is {names!r:.60}. Pass a column name, or a list of names."
                )
        return open_shapes(self.data, side, type(self).__name__.lower(), roles)


@dataclass(frozen=True, eq=False)
class Lines(Shape):
    """point + t x direction, for any t, which the output gives as `position`. Without `point`, through the origin."""

    _: KW_ONLY
    point: Columns = None
    direction: Columns = None


@dataclass(frozen=True, eq=False)
class Segments(Shape):
    """From `start`, where the output's `position` is 0, to `end`, where it is 1."""

    _: KW_ONLY
    start: Columns = None
    end: Columns = None


@dataclass(frozen=True, eq=False)
class Flats(Shape):
    """`point` plus any multiples of the basis vectors; the output's `position` lists them.

    `basis` names several vector columns, or one that holds a list of vectors.
    """

    _: KW_ONLY
    point: Columns = None
    basis: Columns = None


@dataclass(frozen=True, eq=False)
class Balls(Shape):
    """Solid: a point inside is at distance 0."""

    _: KW_ONLY
    center: Columns = None
    radius: Columns = None


_SHAPE_CLASSES = {shape_class.__name__.lower(): shape_class for shape_class in (Lines, Segments, Flats, Balls)}


def _get_roles(shape_class: type[Shape]) -> list[str]:
    """Return the names of the parameters that select columns: every field but `data`."""
    return [field.name for field in fields(shape_class)[1:]]


def parse_shape(option: str, data: Any, text: str) -> Shape:
    """Return `data` as the shapes described by `text`, such as "lines(point=p, direction=[dx, dy])"."""
    name, values, roles = parse_call(option, text)
    if name not in _SHAPE_CLASSES or values or not set(roles) <= set(_get_roles(_SHAPE_CLASSES[name])):
        forms = (f"{key}({'=, '.join(_get_roles(shape_class))}=)" for key, shape_class in _SHAPE_CLASSES.items())
        raise OptionError(f"`{option}` is {text!r}. Pass one of {', '.join(forms)}, with a column after each =.")
    return _SHAPE_CLASSES[name](data, **roles)


def restore_shape(data: Any, side: str, metric: str) -> Any:
    """Return one side of a finished job, wrapped as shapes if the stored `metric` says that it held shapes."""
    shape_side, _, text = metric.partition(" ")
    return parse_shape("metric", data, text) if shape_side == side and not isinstance(data, Shape) else data
