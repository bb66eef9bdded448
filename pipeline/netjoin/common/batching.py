"""Grouping of work items into tasks."""

from collections.abc import Callable, Iterable


def batch_by_weight[Item](
    items: Iterable[Item], get_weight: Callable[[Item], float], min_weight: float
) -> list[list[Item]]:
    """Split `items` into consecutive batches, each of which ends once its total weight reaches `min_weight`."""
    batches: list[list[Item]] = []
    batch_weight = min_weight
    for item in items:
        if batch_weight >= min_weight:
            batches.append([])
            batch_weight = 0
        batches[-1].append(item)
        batch_weight += get_weight(item)
    return batches
