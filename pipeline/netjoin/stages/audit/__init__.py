"""Audit: test the recall, overall and by stratum, and compare some rows with an independent brute force."""
