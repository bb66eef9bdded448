"""The report of a join. Stored results hold these keys, so each is spelled out here and must not change."""

from typing import Any, NamedTuple

import numpy as np

from netjoin.job.context import JobContext
from netjoin.job.records import PartitionOutput
from netjoin.planning import recall_test
from netjoin.request.options import Options
from netjoin.stages.audit.recall_check import RecallProof
from netjoin.stages.audit.strata_check import StratumState
from netjoin.stages.audit.verdict import AuditReport, create_empty_report
from netjoin_workers.methods.local_join import WorkCounters

type Report = dict[str, Any]


class JoinSummary(NamedTuple):
    """The sections of the report that describe how the matches were found."""

    plan: Report | None
    work: Report
    audit: AuditReport
    check: Report | None = None  # None: the join ran exactly
    exact_reason: str | None = None  # why a join with `recall` ran exactly


def summarise_empty_join() -> JoinSummary:
    return JoinSummary(None, {"methods": []}, create_empty_report(), None, "a side has no row that can match")


def describe_work(job: JobContext, shards: PartitionOutput, shard_pair_count: int, counters: WorkCounters) -> Report:
    query_shards, data_shards = shards
    return {
        "query_shards": len(query_shards),
        "data_shards": len(data_shards),
        "shards_from_index": job.prebuilt_shard_count,
        "cells": sum(shard.cell_count for shard in data_shards),
        "shard_pairs_run": shard_pair_count,
        "shard_pairs_skipped": len(query_shards) * len(data_shards) - shard_pair_count,
        "distances_scored": counters.scored_pairs,
        "distances_measured": counters.exact_distances,
        "distances_skipped": max(job.plan.left_rows * job.plan.right_rows - counters.scored_pairs, 0),
        "methods": sorted(counters.method_names),
    }


def _describe_stratum(state: StratumState) -> Report:
    recalls = state.recalls[~np.isnan(state.recalls)]
    recall = float(recalls.mean()) if len(recalls) else None
    return {
        "kind": state.stratum.feature,
        "label": state.stratum.label,
        "fraction": round(state.stratum.fraction, 4),
        "rows": len(recalls),
        "recall": 1.0 if state.status == "exact" else recall,
        "status": state.status,
        "repairs": state.repair_count,
    }


def describe_check(proof: RecallProof, strata: list[StratumState]) -> Report:
    return {
        "rows": len(proof.recalls),
        "recall": float(proof.recalls.mean()),
        "effort": proof.probe_factor,
        "attempts": proof.attempt_count,
        "strata": list(map(_describe_stratum, strata)),
    }


def _describe_guarantee(options: Options, summary: JoinSummary) -> Report:
    check = summary.check
    guarantee: Report = {"mode": options.mode, "eps": options.eps, "recall": options.recall, "text": "exact"}
    if options.mode == "eps":
        guarantee["text"] = f"proved within a factor of {1 + options.eps:g}"
    if options.recall is not None:
        evidence = f"{check['recall']:.4f} on {check['rows']:,} fresh rows" if check else "it ran exactly"
        guarantee["text"] = (
            f"recall at least {options.recall} overall and {recall_test.get_stratum_target(options.recall):g} in each "
            f"stratum, with {1 - recall_test.RISK:.0%} confidence ({evidence})"
        )
        guarantee |= {"ran_exactly": check is None, "check": check}
        if check is None:
            guarantee["reason"] = summary.exact_reason
    if (options.dedup or options.how == "anti") and (options.eps or check):
        guarantee["text"] += ", so extra rows may be kept"
    return guarantee


def create_report(
    options: Options, summary: JoinSummary, row_counts: dict[str, int], stage_seconds: dict[str, float]
) -> Report:
    """Return the report, without the job's identity and total time, which `lifecycle` adds."""
    return {
        "promise": _describe_guarantee(options, summary),
        "rows": row_counts,
        "stages": stage_seconds,
        "plan": summary.plan,
        "work": summary.work,
        "audit": summary.audit,
    }
