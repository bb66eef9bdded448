"""Reject coordinates that the metric would misread: in different systems, in the wrong unit or in the wrong order."""

import json
from collections.abc import Mapping

from netjoin.errors import InputError, OptionError
from netjoin.inputs import Source
from netjoin.inputs.columns import column_types
from netjoin.inputs.columns.crs import find_common_crs, get_crs_properties
from netjoin.request.axis_names import AxisOrder, infer_axis_order
from netjoin_workers.spaces.base import Space


def check_coordinates(sources: Mapping[str, Source], space: Space, is_metric_given: bool) -> str | None:
    """Check `sources` against `space`, and return their CRS. The keys are descriptions, as in "the left input"."""
    crs = find_common_crs((description, source.vectors.crs) for description, source in sources.items())
    has_index = space.name != "shapes" and any(source.implied_space for source in sources.values())
    orders = {description: infer_axis_order(source.on) for description, source in sources.items()}
    for index, (description, source) in enumerate(sources.items()):
        if source.vectors.crs is not None:
            _check_crs(source.vectors.crs, description, space, has_index)
        # A geometry is decoded in the metric's order, whatever its name.
        if source.vectors.column_type in column_types.POINT_TYPES:
            orders[description] = AxisOrder(space.latitude_axis != 0, is_angular=False)
        elif (order := orders[description]) is not None:
            _check_column_names(source, order, "right_on" if index else "on", space, is_metric_given)
    if not space.is_spherical and space.name != "shapes":
        _check_planar_orders(sources, orders, crs)
    return crs


def _check_crs(crs: str, description: str, space: Space, has_index: bool) -> None:
    properties = get_crs_properties(crs)
    if properties.is_geocentric:
        problem, remedy = "geocentric coordinates", "Reproject them to EPSG:4326, or to a projected system."
    elif not properties.is_geographic and space.is_spherical:
        problem, remedy = "projected coordinates", 'Set `metric` to "euclidean", or reproject them to EPSG:4326.'
    elif properties.is_geographic and space.name == "shapes":
        problem, remedy = "degrees", "Shapes need a plane, so reproject both inputs to a projected system."
    elif not properties.is_on_earth and not space.returns_angles:
        problem, remedy = "degrees on another body than the Earth", 'Set `metric` to "angular".'
    elif properties.is_geographic and not space.is_spherical:
        problem, remedy = "degrees", 'Set `metric` to "haversine" for metres, or to "angular" for degrees of arc.'
    else:
        return
    if has_index:  # its metric is fixed
        remedy = f"The index uses {space.name}. Reproject them to its system, or build it with another `metric`."
    raise InputError(f"The points of {description} are in {problem}: {properties.name}. {remedy}")


def _check_column_names(source: Source, order: AxisOrder, option: str, space: Space, is_metric_given: bool) -> None:
    names = " and ".join(map(repr, source.on))
    if space.name == "euclidean" and order.is_angular and not is_metric_given:
        raise OptionError(
            f"The columns {names} look like degrees on a sphere, which are not distances. Set `metric` to "
            '"haversine" for metres, with the latitude first; to "angular" for degrees of arc, with the longitude '
            'first; or to "euclidean" to treat them as a plane.'
        )
    if not space.is_spherical or order.is_longitude_first == (space.latitude_axis == 1):
        return
    rule = f"{space.name} takes the {'longitude' if space.latitude_axis == 1 else 'latitude'} first"
    if source.implied_space is not None:  # only an index has a metric of its own here
        raise InputError(f"The index's columns {names} look swapped: {rule}. Build it again in that order.")
    if len(source.on) == 1:
        raise OptionError(f"The values of column {names} look swapped: {rule}. Reverse them, and rename the column.")
    raise OptionError(
        f"The columns {names} look swapped: {rule}. Pass {option}={json.dumps(source.on[::-1], ensure_ascii=False)}, "
        "or rename them if the order is right."
    )


def _check_planar_orders(
    sources: Mapping[str, Source], orders: Mapping[str, AxisOrder | None], crs: str | None
) -> None:
    """Reject opposite axis orders for degrees and geometries. Plain (x, y) and (y, x) may be deliberate."""
    known_orders = {description: order for description, order in orders.items() if order is not None}
    for description, order in known_orders.items():
        if order.is_angular and crs is not None:
            raise InputError(
                f"The columns {sources[description].on} of {description} look like degrees, but the other points are "
                f"in {get_crs_properties(crs).name}. Reproject one to the other's coordinate system."
            )
    is_geometry = any(source.vectors.column_type in column_types.POINT_TYPES for source in sources.values())
    is_angular = all(order.is_angular for order in known_orders.values())
    if (is_geometry or is_angular) and len({order.is_longitude_first for order in known_orders.values()}) > 1:
        columns = " and ".join(f"{sources[description].on} of {description}" for description in known_orders)
        raise OptionError(
            f"The columns {columns} look like opposite axis orders. Name x, or the longitude, first in both."
        )
