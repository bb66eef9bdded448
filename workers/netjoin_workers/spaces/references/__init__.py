"""A brute-force implementation of each metric, for the audit.

These import no kernel and no `Space`, so that they cannot share a bug with the code that they check.
"""
