"""Lowering: from a circuit to the plan of one query. Nothing here imports JAX.

1. `nodes.fuse` merges each sum with its products, leaving two kinds of node.
2. `folds.fold` groups nodes of one shape, and decides how the weights are stacked.
3. `schedule.schedule` packs a set of nodes into a few loops.
4. `plans` chooses the nodes and the arithmetic that a query needs.

For training on a CPU, `division.divide` schedules a tree as one forest for each core.
"""
