"""Edit distance, by RapidFuzz."""

from itertools import pairwise
from typing import override

import numpy as np
from rapidfuzz.distance.Levenshtein import distance
from rapidfuzz.process import cdist, cpdist

from netjoin_workers.core.batching import split_by_weight
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.spaces.references.base import Array, Reference

_BATCH_CODE_POINTS = 1 << 20  # bounds the decoded strings
_PAIR_OVERHEAD = 16  # in code points; also bounds a batch of empty strings
_MAX_SCORE_CUTOFF = 2**30  # RapidFuzz takes an integer, and a greater cutoff would prune nothing


def _decode_strings(rows: Ragged) -> list[str]:
    text = rows.items.astype("<u4", copy=False).tobytes().decode("utf-32-le")
    return [text[start:stop] for start, stop in pairwise(rows.starts.tolist())]


class Levenshtein(Reference):
    relative_tolerance = 0

    @override
    def compute_distances(self, left: Ragged, left_indices: Array, right: Ragged, right_indices: Array) -> Array:
        distances = np.empty(len(left_indices))
        pair_sizes = left.lengths[left_indices] + right.lengths[right_indices] + _PAIR_OVERHEAD
        for batch in split_by_weight(pair_sizes, _BATCH_CODE_POINTS):
            left_strings = _decode_strings(left[left_indices[batch]])
            right_strings = _decode_strings(right[right_indices[batch]])
            distances[batch] = cpdist(left_strings, right_strings, scorer=distance, score_hint=64)
        return distances

    @override
    def find_candidates(self, left: Ragged, right: Ragged, max_distances: Array) -> Array:
        is_candidate = np.ones((len(left), len(right)), bool)
        right_strings = _decode_strings(right)
        for cutoff in np.unique(max_distances[max_distances < _MAX_SCORE_CUTOFF]):
            indices = np.flatnonzero(max_distances == cutoff)
            distances = cdist(_decode_strings(left[indices]), right_strings, scorer=distance, score_cutoff=int(cutoff))
            is_candidate[indices] = distances <= cutoff
        return is_candidate

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 4e-7, 2e-8 + dimensions * 3e-9 + dimensions**2 * 5e-11
