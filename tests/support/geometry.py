"""Random shapes, and an oracle for their distances by least squares. It shares no code with netjoin."""

import numpy as np
import pyarrow as pa

from netjoin import Balls, Flats, Lines, Segments

SHAPE_TYPES = ("lines", "segments", "flats", "balls")


def to_vector_column(rows):
    return pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(rows).ravel(), rows.shape[1])


def generate_shapes(shape_type, count, dimensions, rng, size=0.3):
    """Return each shape's anchor, and its direction, end, basis or radius."""
    anchors, steps = rng.normal(size=(2, count, dimensions))
    if shape_type == "flats":
        return anchors, rng.normal(size=(count, 2, dimensions))
    return anchors, {"lines": steps, "segments": anchors + size * steps, "balls": size * np.abs(steps[:, 0])}[
        shape_type
    ]


def to_shape_input(shape_type, anchors, parameters, **columns):
    """Return the netjoin input for the arrays of `random_shapes`, with any further `columns`."""
    if shape_type == "flats":
        basis = {f"b{index}": to_vector_column(parameters[:, index]) for index in range(parameters.shape[1])}
        return Flats(pa.table({"a": to_vector_column(anchors), **basis, **columns}), point="a", basis=list(basis))
    table = pa.table(
        {
            "a": to_vector_column(anchors),
            "b": parameters if shape_type == "balls" else to_vector_column(parameters),
            **columns,
        }
    )
    if shape_type == "balls":
        return Balls(table, center="a", radius="b")
    return Lines(table, point="a", direction="b") if shape_type == "lines" else Segments(table, start="a", end="b")


def compute_all_distances(shape_type, queries, anchors, parameters):
    """Return the distances (query_count, shape_count), and the positions (query_count, shape_count, rank) or None."""
    queries, anchors, parameters = (np.asarray(array, np.float64) for array in (queries, anchors, parameters))
    offsets = queries[:, None] - anchors
    if shape_type == "balls":
        return np.maximum(np.linalg.norm(offsets, axis=2) - parameters, 0), None
    bases = (
        parameters
        if shape_type == "flats"
        else (parameters - anchors if shape_type == "segments" else parameters)[:, None]
    )
    positions = np.einsum("qsd,sdm->qsm", offsets, np.linalg.pinv(bases))
    positions = np.clip(positions, 0, 1) if shape_type == "segments" else positions
    return np.linalg.norm(offsets - np.einsum("qsm,smd->qsd", positions, bases), axis=2), positions
