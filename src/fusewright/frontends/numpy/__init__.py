"""Compiles plain NumPy functions by tracing them. `docs/numpy.md` tells how the parts fit."""
