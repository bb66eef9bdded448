"""Infer from column names which coordinate is the longitude and which the latitude."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_COMBINED_NAME = re.compile(r"(?P<longitude_first>(lon|lng|long|longitude)lat|radec)|lat(itude)?(lon|lng)|decra")


class AxisOrder(NamedTuple):
    is_longitude_first: bool
    is_angular: bool  # whether both names imply degrees, unlike x and y


class _NamingStyle(NamedTuple):
    longitude_words: str  # separated by spaces
    latitude_words: str
    is_angular: bool


# In order of precedence: "dec_long" and "lon_y" are longitudes.
_GEOGRAPHIC = _NamingStyle(
    "lon long lng lons longitude longitudes longitud", "lat lats latitude latitudes latitud", True
)
_STYLES = (
    _GEOGRAPHIC,
    _NamingStyle("ra ascension", "dec de decl declination", True),
    _NamingStyle("x east easting eastings e alpha az azimuth l", "y north northing northings n delta el alt b", False),
)


def _score_name(name: str, style: _NamingStyle) -> int:
    """Return 1 for a longitude, -1 for a latitude, and 0 for neither or both."""
    words = {word.lower() for word in _WORD.findall(name)}
    return bool(words & {*style.longitude_words.split()}) - bool(words & {*style.latitude_words.split()})


def _differ_by_axis_word(longitude_name: str, latitude_name: str, style: _NamingStyle) -> bool:
    """Match names without word boundaries, such as INTPTLON and INTPTLAT, or RAJ2000 and DEJ2000."""
    return any(
        longitude_name[: match.start()] + latitude_word + longitude_name[match.end() :] == latitude_name
        for longitude_word in style.longitude_words.split()
        for match in re.finditer(longitude_word, longitude_name)
        for latitude_word in style.latitude_words.split()
    )


def infer_axis_order(names: Sequence[str]) -> AxisOrder | None:
    """Return the order implied by the names of two numeric columns or one column of pairs; None if ambiguous."""
    if len(names) == 1 and (match := _COMBINED_NAME.search("".join(_WORD.findall(names[0])).lower())):
        return AxisOrder(bool(match["longitude_first"]), is_angular=False)
    if len(names) != 2:
        return None
    first, second = names
    for style in _STYLES:
        difference = _score_name(first, style) - _score_name(second, style)
        if abs(difference) == 2:  # both names match
            return AxisOrder(difference > 0, style.is_angular)
        if _differ_by_axis_word(first.lower(), second.lower(), style):
            return AxisOrder(True, style.is_angular)
        if _differ_by_axis_word(second.lower(), first.lower(), style):
            return AxisOrder(False, style.is_angular)
        if difference and style is _GEOGRAPHIC:  # one such name is enough
            return AxisOrder(difference > 0, is_angular=False)
    return None
