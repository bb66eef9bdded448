"""Settings for the whole suite: reproducible Hypothesis examples, and assertion rewriting in `support`."""

import pytest
from hypothesis import HealthCheck, settings

# No deadline or health checks, because an example's first call can compile kernels.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
