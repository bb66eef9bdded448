"""Numba kernels and local joins: arrays in, arrays out. Imports neither Dask, Arrow nor netjoin."""
