"""A slow, plain brute-force search in float64. It shares no code with netjoin."""

import numpy as np


def compute_distance_matrix(left, right, metric="euclidean"):
    """Return the distance matrix, of shape (len(left), len(right)), under euclidean, cosine or dot."""
    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
    if metric == "cosine":
        left, right = (rows / np.sqrt((rows**2).sum(axis=1, keepdims=True)) for rows in (left, right))
    distance_matrix = np.empty((len(left), len(right)))
    for left_row, query in enumerate(left):
        if metric == "dot":
            distance_matrix[left_row] = -(right * query).sum(axis=1)
        else:
            squared_distances = ((right - query) ** 2).sum(axis=1)
            distance_matrix[left_row] = squared_distances / 2 if metric == "cosine" else np.sqrt(squared_distances)
    return distance_matrix


def compute_query_distances(left, right, metric, query_rows):
    """Return the distance matrix of `left[query_rows]`. If `right` is None, a row is at infinity from itself."""
    distance_matrix = compute_distance_matrix(np.asarray(left)[query_rows], left if right is None else right, metric)
    if right is None:
        distance_matrix[np.arange(len(query_rows)), query_rows] = np.inf
    return distance_matrix


def find_nearest(left, right, k, metric="euclidean", query_rows=None):
    """Return the right rows and distances of the k nearest neighbours of `query_rows` (default: all left rows).

    Ties go to the lower row. If `right` is None, this is a self-join, in which no row matches itself.
    """
    distance_matrix = compute_query_distances(
        left, right, metric, np.arange(len(left)) if query_rows is None else query_rows
    )
    neighbour_count = min(k, distance_matrix.shape[1] - (right is None))
    right_rows = np.argsort(distance_matrix, axis=1, kind="stable")[:, :neighbour_count]
    return right_rows, np.take_along_axis(distance_matrix, right_rows, axis=1)


def find_pairs(distance_matrix, is_eligible, k, radius):
    """Return (left_row, right_row, rank, distance) for each left row's k nearest eligible rows within `radius`.

    `is_eligible` has the shape of `distance_matrix`. `k` and `radius` can each be None, for no limit.
    """
    matches = []
    for left_row, distances in enumerate(distance_matrix):
        candidates = [
            (distance, right_row)
            for right_row, distance in enumerate(distances)
            if is_eligible[left_row, right_row] and (radius is None or distance <= radius)
        ]
        for rank, (distance, right_row) in enumerate(sorted(candidates)[:k], start=1):
            matches.append((left_row, right_row, rank, distance))
    return matches
