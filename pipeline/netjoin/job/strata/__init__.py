"""Recall by stratum: the features that search stores for each left row, and the strata that they define."""
