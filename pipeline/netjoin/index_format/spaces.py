"""Record an index's space in its catalog, and restore it. A metric function is identified, but never stored."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from netjoin.errors import OptionError
from netjoin.index_format.catalog import Catalog, SpaceRecord
from netjoin.request.metric_libraries import BYTECODE_TAG, compute_library_digest, is_same_metric
from netjoin.request.plugin_lookup import parse_metric
from netjoin_workers.spaces import IMPLIED_SPACES, SPACES
from netjoin_workers.spaces.base import Space


def record_space(space: Space) -> SpaceRecord:
    options = {}
    for field in fields(space):
        value = getattr(space, field.name)
        if value is not field.default:
            options[field.name] = value.tolist() if isinstance(value, np.ndarray) else value
    if any(map(callable, options.values())):
        return SpaceRecord(space.name, space.spec, None, BYTECODE_TAG)
    return SpaceRecord(space.name, space.spec, options)


def restore_space(record: SpaceRecord, metric: Any) -> Space | None:
    """Return the recorded space, or None if it needs a function and `metric` is None.

    Raise OptionError if `metric` is not the recorded one.
    """
    if record.options is not None:
        registry = SPACES if record.name in SPACES.class_paths else IMPLIED_SPACES
        space = registry[record.name](**record.options)
    elif metric is None:
        return None
    else:
        space = parse_metric(metric)
    if metric is not None and not is_same_metric(record.spec, record.bytecode_tag, parse_metric(metric)):
        remedy = "Pass that function, or build the index again" if record.needs_function else "Leave it out"
        raise OptionError(f"`metric` is {metric!r}, but this index was built for {record.spec}. {remedy}.")
    return space


def compute_function_version(catalog: Catalog, space: Space) -> list[str | None] | None:
    """Return the digests of a metric function and of its libraries; None for a built-in metric."""
    return [space.spec, compute_library_digest(space)] if catalog.space.needs_function else None


def drop_stale_partition(catalog: Catalog, space: Space) -> Catalog:
    """Return `catalog` without its partition if the metric function has changed, since shard bounds are distances."""
    if catalog.partition is None or (version := compute_function_version(catalog, space)) is None:
        return catalog
    # netjoin 0.3.0 recorded no libraries. A join still compares the embedding of a stored sample.
    stored_version = catalog.partition.function_version or [catalog.space.spec, version[1]]
    return catalog if version == stored_version else replace(catalog, partition=None)
