"""The one-line summary of a result."""

from netjoin.output.format_v1 import ReportView


def format_summary(report: ReportView, result_row_count: int) -> str:
    """Return the row counts, the guarantee, the audit result and the running time."""
    if report.dedup_options:
        counts = f"{result_row_count - report.dropped_row_count:,} rows kept, {report.dropped_row_count:,} dropped"
    elif report.join_type == "semi":
        counts = f"{result_row_count:,} rows with a match, {report.unmatched_row_count:,} without"
    elif report.join_type == "anti":  # which finds one pair for each matched row
        counts = f"{result_row_count:,} rows without a match, {report.pair_count:,} with one"
    else:
        counts = f"{report.pair_count:,} pairs, {report.unmatched_row_count:,} unmatched rows"
    if report.rejected_row_count:
        counts += f", {report.rejected_row_count:,} rejected"
    sentences = [text[:1].upper() + text[1:].rstrip(".") for text in (report.guarantee_text, report.audit_text)]
    return ". ".join([counts, *sentences, f"{report.total_seconds:.2f} s."])
