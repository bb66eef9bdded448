"""The stages in order. `run_pipeline` reads, joins and writes, and `join_chunks` runs the stages from plan to audit."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from netjoin.driver import report
from netjoin.driver.passes import run_passes
from netjoin.driver.repair import enforce_strata
from netjoin.driver.report import JoinSummary, Report
from netjoin.driver.run_context import RunContext
from netjoin.index_format.rows import find_usable_index
from netjoin.job.context import JobContext
from netjoin.job.records import PartitionOutput
from netjoin.job.results import ResultPartition, TooManyMatchesError
from netjoin.job.store_keys import StoreKeys
from netjoin.job.strata.features import remove_features
from netjoin.job.strategy import ExactFallback, TuningResult, select_strategy
from netjoin.request.keep import get_keep_key
from netjoin.request.request import Request
from netjoin.stages.audit.recall_check import audit_matches, check_recall, draw_validation_sample
from netjoin.stages.audit.strata_check import StrataChecker
from netjoin.stages.partition import partition_rows
from netjoin.stages.plan.create_job import plan_job
from netjoin.stages.plan.index_reuse import describe_prebuilt_shards, get_unpartitioned_chunks, preload_shards
from netjoin.stages.read.keep_order import renumber_rows
from netjoin.stages.read.key_encoding import KeyEncoding, encode_keys
from netjoin.stages.read.read import read_inputs
from netjoin.stages.reduce.merge import reduce_candidates
from netjoin.stages.reduce.mutual import keep_mutual_pairs
from netjoin.stages.tune.tuner import tune_search
from netjoin.stages.write.carried_columns import CarriedColumns
from netjoin.stages.write.dedup import write_groups
from netjoin.stages.write.destination import Part, PartLimits, PartWriter
from netjoin.stages.write.parts import write_matches
from netjoin.storage.chunks import Chunk, estimate_carried_row_bytes
from netjoin.storage.memory_budget import MemoryBudget
from netjoin_workers.methods.local_join import WorkCounters

type JoinOutput = tuple[list[ResultPartition], JoinSummary]


class PipelineOutput(NamedTuple):
    parts: list[Part]
    rejected_rows: Iterable[pa.Table]
    report: Report


def run_pipeline(run: RunContext, request: Request) -> PipelineOutput:
    """Run every stage of `request`."""
    left, right, rejected_rows = _read_chunks(run, request)
    max_pairs = run.resources.compute_max_pairs(estimate_carried_row_bytes(left, right))
    partitions, summary = _find_matches(run, request, left, right, max_pairs)
    parts, row_counts = _write_parts(run, request, left, right, partitions, max_pairs)
    row_counts["rejected"] = sum(map(len, rejected_rows))  # read here, where a damaged table can still be rebuilt
    return PipelineOutput(
        parts, rejected_rows, report.create_report(request.options, summary, row_counts, run.stage_seconds)
    )


def join_chunks(run: RunContext, request: Request, label: str, left: list[Chunk], right: list[Chunk]) -> JoinOutput:
    """Store the matches of every left row under `label`. A failed recall check repeats search to audit."""
    executor, counters = run.executor, WorkCounters()
    with run.time_stage("plan"):
        job = plan_job(executor, run.store, request, run.resources, label, {"left": left, "right": right})
    with run.time_stage("partition"):
        shards, first_added_row = _partition_chunks(run, request, job, left, right)
    decision: TuningResult | ExactFallback | None = None
    if job.options.recall is not None:
        with run.time_stage("tune"):
            decision = tune_search(executor, job, left, job.options.recall, counters)
    while True:
        tuning, check = decision if isinstance(decision, TuningResult) else None, None
        with run.time_stage("audit"):
            sample = draw_validation_sample(executor, request, job, left, tuning)
        # Search, and then refine or certify.
        candidates, shard_pair_count = run_passes(run, job, shards, select_strategy(job, tuning))
        counters.add(candidates.counters)
        with run.time_stage("reduce"):
            results = reduce_candidates(executor, job, candidates.map_outputs, sample.row_ids)
        if tuning is None:
            break
        with run.time_stage("audit"):
            proof = check_recall(executor, job, tuning, sample, results.validation_matches, first_added_row, counters)
        if proof:
            with run.time_stage("strata"):
                checker = StrataChecker(executor, job, shards, first_added_row, proof.checked_rows, counters)
                results, strata = enforce_strata(checker, tuning, results, sample.row_ids)
            check = report.describe_check(proof, strata)
            break
        remove_features(job)
        job = job.for_attempt(job.attempt + 1)
        decision = tuning.escalate_parameters(job.attempt)
    with run.time_stage("audit"):
        audit = audit_matches(executor, request, job, right, sample, results.validation_matches, counters.scored_pairs)
    work = report.describe_work(job, shards, shard_pair_count, counters)
    exact_reason = decision.reason if isinstance(decision, ExactFallback) else None
    return results.partitions, JoinSummary(job.plan.to_dict(), work, audit, check, exact_reason)


def _read_chunks(run: RunContext, request: Request) -> tuple[list[Chunk], list[Chunk], Iterable[pa.Table]]:
    """Return the left and right chunks, with their final keys and row IDs, and the rejected rows."""
    executor, store, max_bytes = run.executor, run.store, run.resources.dictionary_bytes
    with run.time_stage("read"):
        chunks, rejected_rows = read_inputs(executor, store, request, run.resources, run.budget)
        rejected_rows.check_valid_rows_remain()
        rejected_tables: Iterable[pa.Table] = rejected_rows
        if not run.output_directory:
            rejected_tables = list(rejected_rows)  # a result in memory must not keep the store alive
            # Restarting on disk costs less before the search than after it.
            run.budget.check_available(_estimate_carried_output_bytes(request, *chunks.values()))
        left, right = encode_keys(executor, store, KeyEncoding.from_request(request, max_bytes), chunks).values()
        if dedup := request.options.dedup:
            left = right = renumber_rows(executor, store, left, get_keep_key(dedup, request.left), max_bytes)
    return left, right, rejected_tables


def _estimate_carried_output_bytes(request: Request, left: list[Chunk], right: list[Chunk]) -> int:
    """Return the bytes of the output's carried columns, or 0 for a range join, whose pairs are not known yet."""
    if request.options.dedup:
        return sum(chunk.carried_bytes for chunk in left)
    matches_per_row = min(request.options.k or 0, sum(chunk.row_count for chunk in right))
    sides = [chunks for chunks, side in zip((left, right), request.inputs, strict=True) if side.carried]
    return sum(chunk.row_count for chunk in left) * matches_per_row * estimate_carried_row_bytes(*sides)


def _partition_chunks(
    run: RunContext, request: Request, job: JobContext, left: list[Chunk], right: list[Chunk]
) -> tuple[PartitionOutput, int | None]:
    """Return the shards, and the first right row outside an index's prebuilt shards, if there is one."""
    index = find_usable_index(request)
    if not (index and job.prebuilt_shards):
        return partition_rows(run.executor, job, left, right), None
    preload_shards(run.executor, job)
    added = get_unpartitioned_chunks(index)
    shards = partition_rows(run.executor, job, left, added, describe_prebuilt_shards(job.prebuilt_shards))
    return shards, next((chunk.first_row for chunk in added if chunk.row_count), None)


def _find_matches(
    run: RunContext, request: Request, left: list[Chunk], right: list[Chunk], max_pairs: int
) -> JoinOutput:
    """Join the chunks: not at all if a side is empty, and in both directions for a mutual join."""
    if not all(any(chunk.row_count for chunk in chunks) for chunks in (left, right)):
        row_count = request.left.row_count
        empty = [ResultPartition("", row, min(row + max_pairs, row_count)) for row in range(0, row_count, max_pairs)]
        return empty, report.summarise_empty_join()
    try:
        partitions, summary = join_chunks(run, request, "join", left, right)
    except TooManyMatchesError as error:
        error.__traceback__ = None  # its frames hold shards
        run.store.remove(StoreKeys("join").prefix)
        run.clear_caches()
        exact_request = replace(request, options=replace(request.options, recall=None))
        partitions, summary = join_chunks(run, exact_request, "exact", left, right)
        summary = summary._replace(exact_reason="a sampled row has too many matches for the driver's memory")
    if request.options.how == "mutual" and request.options.k:
        swapped = request.swap_sides()
        is_own_reverse = request.has_identical_sides and swapped.keys == request.keys
        backward = partitions if is_own_reverse else join_chunks(run, swapped, "back", right, left)[0]
        with run.time_stage("reduce"):
            partitions = keep_mutual_pairs(run.executor, run.store, partitions, backward, max_pairs)
    return partitions, summary


def _write_parts(
    run: RunContext,
    request: Request,
    left: list[Chunk],
    right: list[Chunk],
    partitions: list[ResultPartition],
    max_pairs: int,
) -> tuple[list[Part], dict[str, int]]:
    """Return the output parts, and the row counts for the report."""
    executor, resources, options = run.executor, run.resources, request.options
    writer = PartWriter(run.store, request.schema, options.space, run.output_directory)
    limits = PartLimits(max_pairs, resources.part_bytes, resources.broadcast_bytes)
    left_columns = CarriedColumns(request.inputs[0].carried, left)
    right_columns = CarriedColumns(request.inputs[1].carried, right)
    row_counts = {"left": request.left.row_count, "right": request.right.row_count}
    with run.time_stage("reduce"):  # reports count the write stage as part of it
        run.clear_caches()  # carried columns, or dedup's groups, need the memory of the cached shards
        if options.dedup:
            parts, row_counts["dropped"] = write_groups(
                executor, writer, options.dedup, partitions, left_columns, limits, resources.max_shard_rows
            )
        else:
            budget = MemoryBudget(math.inf) if run.output_directory else run.budget
            parts = write_matches(
                executor, writer, options.how, partitions, left_columns, right_columns, limits, budget
            )
    matched_row_count = sum(partition.matched_row_count for partition in partitions)
    row_counts["pairs"] = sum(partition.pair_count for partition in partitions)
    row_counts["unmatched"] = sum(chunk.selected_row_count for chunk in left) - matched_row_count
    return parts, row_counts
