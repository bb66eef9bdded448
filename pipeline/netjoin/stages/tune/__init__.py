"""Tune: find the cheapest search parameters that reach the target recall on a sample."""
