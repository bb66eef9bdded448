"""Intermediate storage between stages, and the shuffle that moves rows between tasks."""

from netjoin.storage.memory import MemoryStore
from netjoin.storage.parquet import ParquetStore
from netjoin.storage.shuffle import MapOutput, Shuffle, ShufflePartition
from netjoin.storage.spilling import SpillingStore
from netjoin.storage.store import Columns, Store

__all__ = [
    "Columns",
    "MapOutput",
    "MemoryStore",
    "ParquetStore",
    "Shuffle",
    "ShufflePartition",
    "SpillingStore",
    "Store",
]
