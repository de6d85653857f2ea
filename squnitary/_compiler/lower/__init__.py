"""Lowering: from a circuit to the nodes that a back end runs. Nothing here imports JAX.

1. `padding.padded` widens a circuit of many shapes, until few remain.
2. `nodes.fuse` merges each sum with its products, which leaves two kinds of node.
3. `folds.fold` groups the nodes of one shape. `layout.Layout` says where their weights lie.
4. `schedule.schedule` packs the nodes into stages, and `tape.record` into a sampler's walk.

`status` says what a mask asks of each node, `channels` what an operator does, and `pairs` joins two
circuits for their overlap. `plans.Plan` prints the result.
"""
