"""Every variable's reduced density matrix given the evidence, from one sweep up and one down.

The marginal is linear in each input node's R. Its gradient G with respect to that R gives the
variable's conditional density f(t)ᵀ G f̄(t), where f(t) = E φ(t).
"""

from collections import defaultdict

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.planar import power_of_two
from squnitary._compiler.emit.slots import Value, read
from squnitary._compiler.lower.folds import fold
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.queries.likelihood import log_norm
from squnitary._compiler.queries.program import (
    Program,
    by_blocks,
    evaluate,
    folded_weights,
    log_mass,
    plan,
    root_mass,
)
from squnitary.circuit.ir import Circuit


class Environments(eqx.Module):
    """G and E of each input node, by fold. A mixture stacks its components on a leading axis."""

    matrices: dict[int, Array]  # (rows, nodes, width, width)
    weights: dict[int, Array]  # (nodes, width, basis size)
    log_evidence: Array  # (rows,)
    circuit: Circuit = eqx.field(static=True)

    def of(self, variable: int) -> list[tuple[Array, Array]]:
        """(G, E) for the variable's input nodes, which lie along the third axis from the end."""
        folded, found = fold(self.circuit), defaultdict(list)
        for node in folded.inputs[variable]:
            number, index = folded.places[node]
            found[number].append(index)
        return [
            (jnp.take(self.matrices[n], index, -3), jnp.take(self.weights[n], index, -3))
            for n, index in ((n, jnp.array(index)) for n, index in found.items())
        ]


def environments(program: Program, evidence: Evidence) -> Environments:
    lowered, weights = plan(program, "posterior", evidence.values.shape[1]), folded_weights(program)
    inputs = {
        number: [node for source in sources for node in source.nodes]
        for number, (shape, sources) in enumerate(lowered.folded.folds)
        if isinstance(shape, InputShape)
    }

    def block(part: Evidence) -> tuple[dict[int, Array], Array]:
        of, slots = evaluate(lowered.densities, weights, part)

        def log_root(values: dict[int, Value]) -> Array:
            return log_mass(*root_mass(of, slots._replace(values=values)))

        logs, pull = jax.vjp(log_root, slots.values)
        *_, cotangents = sweep.backward(of, weights, part, slots, *pull(jnp.ones_like(logs)))
        matrices = {}
        for number, nodes in inputs.items():
            gradient, exponent = read(of, slots._replace(values=cotangents), nodes)
            factor = power_of_two(-2 * exponent, logs.dtype)[..., None, None]
            matrices[number] = (gradient.matrix * factor).swapaxes(0, 1)
        return matrices, logs

    matrices, logs = by_blocks(block, lowered.rows, evidence)
    logs = logs if program.unitary else logs - log_norm(program)
    return Environments(matrices, {n: weights[n] for n in inputs}, logs, program.circuit)
