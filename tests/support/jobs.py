"""Small jobs that, between them, go through every stage."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import netjoin
from support import datasets
from support.forcing import force_resources


class Job(NamedTuple):
    """A call of `function` on the files `inputs`, which `write_inputs` creates."""

    function: Callable
    inputs: list[str]
    options: dict
    stages: list[str]  # the task labels that no job above it has
    cache_bytes: int = 10**8
    task_bytes: int = 60_000  # so that a few hundred rows make several chunks and parts

    def run(self, directory, **settings):
        """Run with the same resources on any executor, so that the plan is the same too."""
        with (
            force_resources(in_memory=False, cache_bytes=self.cache_bytes, task_bytes=self.task_bytes, thread_count=1),
            mock.patch("netjoin.planning.cost_model.estimate_refine_seconds", return_value=0),
        ):
            return self.function(*(directory / name for name in self.inputs), **self.options, **settings)


def join_to_segments(points, segments, **options):
    return netjoin.join(points, netjoin.Segments(segments, start="start", end="end"), **options)


JOBS = {
    "eps": Job(
        netjoin.join,
        ["left"],
        {"k": 3, "eps": 0.1, "method": "scan", "shard_rows": 150},
        ["read", "sample", "route", "partition", "search", "certify", "reduce", "audit", "publish"],
    ),
    "dedup": Job(
        netjoin.dedup, ["left"], {"radius": 0.25, "keep": ("max", "score"), "shard_rows": 150}, ["order", "group"]
    ),
    "mutual": Job(
        netjoin.join,
        ["left", "right"],
        {"k": 3, "how": "mutual", "by": "shop", "shard_rows": 150},
        ["keys", "mirror", "mutual"],
    ),
    "radius": Job(
        netjoin.join, ["left", "right"], {"radius": 0.25, "how": "left", "shard_rows": 150}, ["request", "fetch"], 4000
    ),
    "recall": Job(
        netjoin.join,
        ["large"],
        {"k": 5, "recall": 0.9, "shard_rows": 2000},
        ["truth", "tune", "forward"],
        1_500_000,
        10**8,
    ),
    "refined": Job(
        netjoin.join, ["large"], {"k": 5, "recall": 0.9, "shard_rows": 6000}, ["propose", "refine"], task_bytes=10**8
    ),
    "shapes": Job(
        join_to_segments, ["left", "segments"], {"shard_rows": 200}, ["request positions", "position"], task_bytes=10**6
    ),
}


def write_inputs(directory):
    rng = np.random.default_rng(0)
    for name, row_count in (("left", 400), ("right", 300)):
        columns = {
            "id": range(row_count),
            "shop": rng.choice(["north", "south", "west"], row_count),
            "score": rng.random(row_count),
        }
        pq.write_table(pa.table({"v": list(rng.random((row_count, 5))), **columns}), directory / name)
    pq.write_table(
        pa.table({"v": list(datasets.create_rows(datasets.generate_embeddings, 12_000, 40))}), directory / "large"
    )
    pq.write_table(pa.table({end: list(rng.random((300, 5))) for end in ("start", "end")}), directory / "segments")
    return directory
