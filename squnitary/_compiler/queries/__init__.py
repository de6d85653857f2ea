"""Queries: each asks the back end for its operations, and mixes the components' answers.

A query is a jitted function of a model's `Components` and a `Request`, and its answers have a
leading axis of rows. `drift.py` keeps it right for weights that are no longer unitary.
`squnitary.models` checks the user's input and calls it. `likelihood.py` is the example to follow.
"""
