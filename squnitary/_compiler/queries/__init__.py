"""Queries: each plans itself, runs the plan block by block, and reads off its answer.

They are pure functions of a circuit, its stacks of weights and the evidence. Checking the user's
input and mixing over components happen in `squnitary.models`.
"""
