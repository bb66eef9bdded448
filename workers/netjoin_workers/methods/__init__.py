"""The registry of search methods."""

from netjoin_workers.core.registry import Registry
from netjoin_workers.methods.base import Method, Workload

METHODS = Registry[Method](
    __name__,
    {
        "scan": "scan.Scan",
        "direct": "scan.direct.Direct",
        "kdtree": "trees.KDTree",
        "bbd": "trees.BBD",
        "rptree": "trees.RPTree",
        "pcatree": "trees.PCATree",
        "twomeans": "trees.TwoMeans",
        "spill": "trees.Spill",
        "forest": "trees.Forest",
        "vptree": "metric_trees.VPTree",
        "navnet": "metric_trees.NavNet",
        "covertree": "metric_trees.CoverTree",
        "allpairs": "allpairs.AllPairs",
        "quadtree": "quadtree.Quadtree",
        "lsh": "hashing.LSH",
        "dolphinn": "hashing.Dolphinn",
        "twonets": "twonets.TwoNets",
        "wspd": "quadtree.wspd.WSPD",
        "edits": "bit_parallel.edits.Edits",
        "bits": "bit_parallel.bits.Bits",
        "jl": "embeddings.maps.JohnsonLindenstrauss",
        "bourgain": "embeddings.maps.Bourgain",
        "ck": "embeddings.maps.CharikarKrauthgamer",
        "postings": "inverted_index.Postings",
        "minhash": "inverted_index.minhash.MinHash",
        "cones": "cones.Cones",
        "modules": "line_reductions.Modules",
    },
)


def select_method(workload: Workload) -> Method:
    """Return the space's method with the highest estimated speed-up, for method="auto"."""
    candidates = (METHODS[name]() for name in workload.space.methods)
    return max(candidates, key=lambda method: method.estimate_speedup(workload))
