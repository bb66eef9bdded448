"""The benchmarks. `python -m benchmarks --help` lists the suites."""
