"""What the signature of `join` repeats from elsewhere agrees with its origin."""

from typing import get_args

import netjoin
from netjoin.request.defaults import JOIN_DEFAULTS
from netjoin.request.options import PartitionerName
from netjoin_workers.partitioners import PARTITIONERS


def test_join_has_the_tabulated_defaults():
    assert netjoin.join.__kwdefaults__ == JOIN_DEFAULTS


def test_the_partition_annotation_lists_every_partitioner():
    assert set(get_args(PartitionerName)) == {"auto", *PARTITIONERS}
