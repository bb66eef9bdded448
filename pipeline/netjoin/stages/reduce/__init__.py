"""Reduce: merge the candidates of each left row into its final matches."""
