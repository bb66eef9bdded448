"""The vector search libraries that netjoin is compared with, and their tuning.

ScaNN's worker process imports these modules on an older Python, with only NumPy, PyArrow and ScaNN installed. They
must not import netjoin, directly or through `harness` and `datasets`.
"""
