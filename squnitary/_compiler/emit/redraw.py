"""Restore the interference between a sum's terms, by drawing one witness again.

With a witness integrated out the terms do not interfere, so the sampler picks one as in a mixture.
That gets every other variable right. Given those, vᵀℓ is linear in the witness's input functions,
and a backward sweep finds the coefficients.
"""

from collections import defaultdict

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import draws, planar, sweep
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.slots import Slots, start
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.plans import Plan
from squnitary._compiler.lower.schedule import Sweep
from squnitary.bases import Basis
from squnitary.circuit.properties import witnesses
from squnitary.optim.stiefel import conjugate


def redraw(
    plan: Plan, weights: list[Array], node: Array, v: Array, drawn: Array, free: Array, share: Array
) -> tuple[Array, Array, Array, Array]:
    """The node's new ℓ, and for each row the witness, its value and whether it changed."""
    assert plan.vectors is not None
    vectors, folded = plan.vectors, plan.folded
    by_layer = witnesses(folded.circuit)
    sums = {n: by_layer[s.layer] for n, s in enumerate(folded.nodes) if s.layer in by_layer}
    table = np.zeros((len(sums), len(drawn)), bool)
    for row, variables in zip(table, sums.values(), strict=True):
        row[list(variables)] = True
    number = jnp.searchsorted(jnp.array(list(sums)), node)
    candidates = jnp.asarray(table)[number][:, None] & free
    witness = candidates.argmax(0).astype(jnp.int32)
    slot = jnp.array([vectors.slots[n] for n in sums])[number]
    width = jnp.array([folded.widths[n] for n in sums])[number]

    def evaluate(values: Array) -> Slots:
        return sweep.run(vectors, weights, Evidence(values), start(vectors, weights[0].dtype))

    slots = evaluate(drawn)
    seed = conjugate(v)[0]
    seeds = {
        w: jnp.zeros_like(values).at[slot].set(seed[:, :w] * (width == w), mode="drop")
        for w, values in slots.values.items()
    }
    *_, cotangents = sweep.backward(vectors, weights, Evidence(drawn), slots, seeds)
    value, changed = jnp.zeros_like(share), jnp.zeros(len(share), bool)
    for basis, coefficients in _coefficients(vectors, weights, slots, cotangents, witness).items():
        draw, possible = draws.value(basis, coefficients, Evidence(share), share)
        value, changed = jnp.where(possible, draw, value), changed | possible
    changed &= candidates.any(0)

    slots = evaluate(
        jnp.where(changed & (jnp.arange(len(drawn))[:, None] == witness), value, drawn)
    )
    result = jnp.zeros_like(v)
    for w, values in slots.values.items():
        result = result.at[0, :, :w].add(jnp.where(width == w, values[slot], 0))
    return result, witness, value, changed


def _coefficients(
    vectors: Sweep, weights: list[Array], slots: Slots, cotangents: dict[int, Array], witness: Array
) -> dict[Basis, Array]:
    """c with vᵀℓ = cᵀφ(witness), in each basis. It is zero in rows whose witness has another."""
    folded, rows = vectors.folded, jnp.arange(len(witness))[:, None]
    parts = defaultdict(list)
    for weight, (shape, sources) in zip(weights, folded.folds, strict=True):
        if not isinstance(shape, InputShape):
            continue
        for source in sources:
            table = np.zeros((2, folded.circuit.num_variables, len(source.starts)), np.int32)
            for n, node in enumerate(source.nodes):
                at = (slice(None), folded.nodes[node].variable, n % len(source.starts))
                table[at] = vectors.slots[node], folded.places[node][1]
            slot, index = jnp.asarray(table)[:, witness]  # (rows, layers); slot 0 where none
            pulled = cotangents[shape.width][slot, :, :, rows] * (slot > 0)[:, :, None, None]
            exponent = slots.exponents[shape.width][slot, rows]
            gradient = planar.join(pulled.transpose(0, 2, 1, 3)).conj()
            parts[shape.basis].append(
                (gradient, jnp.where(slot > 0, exponent, 2**30), weight[index])
            )
    found = {}
    for basis, layers in parts.items():
        least = jnp.concatenate([exponent for _, exponent, _ in layers], 1).min(1, keepdims=True)
        total = sum(
            planar.einsum("blk,bl,blkm->mb", g, planar.power_of_two(least - e, g.real.dtype), w)
            for g, e, w in layers
        )
        found[basis] = planar.split(jnp.asarray(total)[None])
    return found
