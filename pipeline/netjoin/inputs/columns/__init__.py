"""Classify Arrow columns, and decode them to NumPy matrices, ragged rows and comparison keys."""
