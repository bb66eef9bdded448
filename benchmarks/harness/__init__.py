"""What the suites share: cases, timing, worker processes, ground truth and reporting."""
