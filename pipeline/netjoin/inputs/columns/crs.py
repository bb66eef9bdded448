"""Coordinate reference systems (CRS). A CRS is represented as text: PROJJSON, WKT or an authority code."""

import json
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from netjoin.errors import InputError, format_value

if TYPE_CHECKING:
    import pyproj

CRS84 = "OGC:CRS84"
_WGS84_CODES = CRS84, "EPSG:4326"  # they differ in axis order, which stored geometries do not follow
_EARTH_RADII = 6.3e6, 6.5e6  # in metres; an ellipsoid outside this range models another body


class CrsProperties(NamedTuple):
    name: str
    is_geographic: bool
    is_geocentric: bool = False
    is_on_earth: bool = True
    degrees_per_unit: float = 1.0
    prime_meridian: float = 0.0  # in degrees east of Greenwich


def normalize_crs(declared: Any) -> str | None:
    """Return the text of a CRS from geometry metadata, or None if it is undefined. WGS 84 becomes `CRS84`."""
    if isinstance(declared, str) and declared.lstrip().startswith("{"):
        declared = json.loads(declared)
    if isinstance(declared, dict):
        code = "{authority}:{code}".format_map(declared["id"]) if "id" in declared else None
        return CRS84 if code in _WGS84_CODES else json.dumps(declared)
    text = str(declared or 0).strip().removeprefix("srid:")
    text = f"EPSG:{text}" if text.isdecimal() else text
    return None if text == "EPSG:0" else CRS84 if text.upper() in _WGS84_CODES else text


@lru_cache(maxsize=64)
def _parse_horizontal_crs(crs: str) -> pyproj.CRS:
    try:
        import pyproj
    except ImportError:
        raise InputError(
            "A coordinate system other than WGS 84 longitude and latitude needs pyproj: pip install 'netjoin[geo]'."
        ) from None
    try:
        parsed = pyproj.CRS(crs).to_2d()
    except pyproj.exceptions.CRSError:
        raise InputError(
            f"The geometry metadata declares an unknown coordinate system ({format_value(crs[:100])}). "
            "Write the input again with PROJJSON, WKT or an EPSG code."
        ) from None
    return parsed.source_crs if parsed.is_bound and parsed.source_crs else parsed


@lru_cache(maxsize=64)
def get_crs_properties(crs: str) -> CrsProperties:
    if crs == CRS84:
        return CrsProperties("WGS 84 (EPSG:4326)", is_geographic=True)
    parsed = _parse_horizontal_crs(crs)
    name = _format_crs(parsed)
    ellipsoid, meridian = parsed.ellipsoid, parsed.prime_meridian
    if not (parsed.is_geographic and ellipsoid and meridian):
        return CrsProperties(name, is_geographic=False, is_geocentric=parsed.is_geocentric)
    # Definitions round their factors, and 100 grads must not exceed 90 degrees.
    units_per_circle = math.tau / parsed.axis_info[0].unit_conversion_factor
    units_per_circle = (
        round(units_per_circle) if math.isclose(units_per_circle, round(units_per_circle)) else units_per_circle
    )
    return CrsProperties(
        name,
        is_geographic=True,
        is_on_earth=_EARTH_RADII[0] < ellipsoid.semi_major_metre < _EARTH_RADII[1],
        degrees_per_unit=360 / units_per_circle,
        prime_meridian=math.degrees(meridian.longitude * float(meridian.unit_conversion_factor)),
    )


def _format_crs(crs: pyproj.CRS) -> str:
    """Return its name and code. Without a code, the name is often "unknown", so add its parameters."""
    if authority := crs.to_authority():
        return f"{crs.name} ({':'.join(authority)})"
    parameters = crs.coordinate_operation.params if crs.coordinate_operation else []
    details = [component.name for component in (crs.datum, crs.coordinate_operation) if component]
    details += [f"{parameter.name} {parameter.value}" for parameter in parameters]
    return f"{crs.name} ({', '.join(details)})"


def _order_easting_first(crs: pyproj.CRS) -> pyproj.CRS:
    """Reorder the axes. Geometries always store x first, and PROJ can ignore the order only in a geographic CRS."""
    description = crs.to_json_dict()
    axes = description.get("coordinate_system", {}).get("axis", [])
    axes.sort(key=lambda axis: axis["direction"] not in ("east", "west"))
    return crs.from_json_dict(description)


@lru_cache(maxsize=64)
def _are_equivalent(first: str, second: str) -> bool:
    first_crs, second_crs = (_order_easting_first(_parse_horizontal_crs(crs)) for crs in (first, second))
    return first_crs.equals(second_crs, ignore_axis_order=True)


def find_common_crs(declarations: Iterable[tuple[str, str | None]]) -> str | None:
    """Return the CRS that all (description, CRS) pairs share, ignoring None. Raises InputError if two differ."""
    common, common_description = None, ""
    for description, crs in declarations:
        if common is None:
            common, common_description = crs, description
        elif crs is not None and crs != common and not _are_equivalent(common, crs):
            raise InputError(
                f"The coordinate systems differ: {common_description} is in {get_crs_properties(common).name}, but "
                f"{description} is in {get_crs_properties(crs).name}. Reproject one to the other's, for example "
                "with GeoDataFrame.to_crs."
            )
    return common
