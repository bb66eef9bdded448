"""Validate the arguments of a join and open its inputs, to produce a `Request`."""
