"""The plan of a job as a value, and the memory, cost and statistical models that it is computed from."""
