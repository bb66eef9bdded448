"""The stages, in order: read, plan, partition, tune, search, refine, certify, reduce, audit and write.

Each has task functions, and a function that the driver calls to submit them. No stage imports another: what they
share is in `netjoin.job`, and `netjoin.driver` composes them.
"""
