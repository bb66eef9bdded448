"""Each module without a leading underscore is a suite.

It defines `generate_cases(options) -> Iterator[Case]` and, if it has options of its own, `add_arguments(parser)`. The
first line of its docstring is its summary in `--help`.
"""
