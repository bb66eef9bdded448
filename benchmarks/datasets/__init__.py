"""Benchmark inputs: public data sets, seeded synthetic ones, and their Parquet files."""
