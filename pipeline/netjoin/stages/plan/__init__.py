"""Plan: sample the rows, and fix every choice that the later stages follow."""
