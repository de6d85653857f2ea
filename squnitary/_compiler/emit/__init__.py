"""Emitting: plans become JAX computations.

`sweep` runs a plan's loops, forwards and backwards, in one of two arithmetics: `vectors` for
amplitudes and `densities` for anything integrated. `sampler` runs the instruction tape.
"""
