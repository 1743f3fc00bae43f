"""Fault injection, to test that a detector finds real faults. It needs Linux and no root privileges.

The worker processes import this package, so it must not import NumPy, Polars or Numba: their start-up would show in
the metrics as a fault of its own.
"""
