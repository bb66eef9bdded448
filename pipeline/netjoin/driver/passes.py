"""Running the passes of a search strategy: the search stage, then refine or certify."""

from copy import replace

from netjoin.driver.run_context import RunContext
from netjoin.job.candidate_writer import PassOutput
from netjoin.job.context import JobContext
from netjoin.job.records import PartitionOutput
from netjoin.job.strategy import ApproximateKnn, ExactKnn, Pass, Strategy, get_radius_scale
from netjoin.stages.certify import certify_shards
from netjoin.stages.refine import refine_graph
from netjoin.stages.search.forwarded import search_forwarded
from netjoin.stages.search.local import is_forwarding_cheaper, search_shards

_REFINE_STAGE = "mend"  # the key that stored reports have for it


def run_passes(run: RunContext, job: JobContext, shards: PartitionOutput, strategy: Strategy) -> tuple[PassOutput, int]:
    """Return the candidates that `strategy` finds, and the number of shard pairs that it searched."""
    executor = run.executor
    with run.time_stage("search"):
        outputs = bound_outputs = search_shards(executor, job, shards, strategy)
    if isinstance(strategy, ExactKnn) and Pass.BOUND in strategy.passes and is_forwarding_cheaper(job, shards, outputs):
        strategy = replace(strategy, forwards_queries=True)
        with run.time_stage("certify"):
            outputs = search_shards(executor, job, shards, strategy)

    match strategy.passes:
        case Pass.BOUND, Pass.CERTIFY:
            with run.time_stage("certify"):
                candidates = certify_shards(executor, job, outputs, get_radius_scale(strategy))
        case Pass.SEARCH, Pass.REFINE:
            with run.time_stage(_REFINE_STAGE):
                candidates = refine_graph(executor, job, shards.data_shards)
        case Pass.SEARCH, Pass.FORWARD:
            assert isinstance(strategy, ExactKnn | ApproximateKnn)
            with run.time_stage("certify" if isinstance(strategy, ExactKnn) else "search"):
                candidates = search_forwarded(executor, job, outputs, strategy.parameters)

    candidates.map_outputs.extend(table for output in outputs for table in output.candidates)
    candidates.counters.add(*(output.counters for output in outputs))
    if outputs is not bound_outputs:
        candidates.counters.add(*(output.counters for output in bound_outputs))
    return candidates, sum(output.shard_pair_count for output in outputs)
