"""A binary min-heap in the first `size` elements of a one-dimensional array."""

from typing import Any

from netjoin_workers.jit import Array, inline_jit


@inline_jit
def heap_push(heap: Array, size: int, item: Any) -> None:
    """Add `item`, so that the heap has size + 1 elements."""
    node = size
    while node and heap[(node - 1) >> 1] > item:
        heap[node], node = heap[(node - 1) >> 1], (node - 1) >> 1
    heap[node] = item


@inline_jit
def heap_replace_min(heap: Array, size: int, item: Any) -> None:
    """Remove the minimum and add `item`."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1 + (heap[min(2 * node + 2, size - 1)] < heap[2 * node + 1])
        if heap[child] >= item:
            break
        heap[node], node = heap[child], child
    heap[node] = item
