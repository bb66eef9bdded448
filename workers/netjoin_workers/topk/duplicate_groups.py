"""Groups of duplicates, from each row's links to earlier rows. Links are sorted by row, then by distance.

In the kernels, `groups` is int32 or int64 (row_count,), and the other arrays have shape (link_count,).
"""

from collections.abc import Iterable

import numpy as np

from netjoin_workers.jit import Array, ir_inline_jit, kernel, make_read_only
from netjoin_workers.topk.collectors import COPY_DISTANCE
from netjoin_workers.topk.matches import Matches


@kernel
def _assign_greedily(groups: Array, rows: Array, earlier_rows: Array, distances: Array) -> None:
    """Write to `groups` each row's nearest kept earlier row, or the group of its first copy."""
    for link in range(len(rows)):
        row, earlier_row = rows[link], earlier_rows[link]
        if groups[row] == row and (distances[link] == COPY_DISTANCE or groups[earlier_row] == earlier_row):
            groups[row] = groups[earlier_row]


@ir_inline_jit
def _find_root(groups: Array, row: int) -> int:
    """Find with path halving."""
    while groups[row] != row:
        groups[row] = groups[groups[row]]
        row = groups[row]
    return row


@kernel
def _union_components(groups: Array, rows: Array, earlier_rows: Array) -> None:
    """Merge the linked trees of the union-find forest `groups`. The lower row becomes the root."""
    for link in range(len(rows)):
        root, earlier_root = _find_root(groups, rows[link]), _find_root(groups, earlier_rows[link])
        groups[max(root, earlier_root)] = min(root, earlier_root)


@kernel
def _compress_paths(groups: Array) -> None:
    """Point each row at its root. One pass suffices, because a parent precedes its children."""
    for row in range(len(groups)):
        groups[row] = groups[groups[row]]


def create_row_ids(row_count: int) -> Array:
    """Return arange(row_count), in 4 bytes each if they fit, because one task holds them all."""
    return np.arange(row_count, dtype=np.int32 if row_count < 2**31 else np.int64)


def assign_groups(row_count: int, link_batches: Iterable[Matches], use_components: bool) -> Array:
    """Return the kept row of each row's group, by connected components or greedily. The links are streamed."""
    groups = create_row_ids(row_count)
    for links in link_batches:
        rows, earlier_rows, distances = map(make_read_only, links)
        if use_components:
            _union_components(groups, rows, earlier_rows)
        else:
            _assign_greedily(groups, rows, earlier_rows, distances)
    if use_components:
        _compress_paths(groups)
    return groups


def find_dropped_rows(groups: Array, links: Matches, start: int, stop: int) -> Matches:
    """Return the dropped rows in start:stop, each with its kept row. The distance is NaN if no link joins the two."""
    rows = start + np.flatnonzero(groups[start:stop] != np.arange(start, stop))
    direct_links = links.take(links.right_rows == groups[links.left_rows])
    distances = np.full(len(rows), np.nan)
    distances[np.searchsorted(rows, direct_links.left_rows)] = np.where(
        direct_links.distances == COPY_DISTANCE, 0, direct_links.distances
    )
    return Matches(rows, groups[rows], distances)
