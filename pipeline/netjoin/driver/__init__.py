"""The driver: composes the stages into a join. It holds summaries and samples, never the rows."""
