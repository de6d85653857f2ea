"""The posteriors of all variables at once, for a circuit whose inputs are categorical and alike."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import matrices
from squnitary._compiler.queries import posterior
from squnitary._compiler.queries.program import Components
from squnitary._compiler.queries.request import Request


@jax.jit
def state_probabilities(components: Components, request: Request) -> Array:
    """(rows, variables, states), for one circuit in which each variable has one input layer.

    The entries of an observed variable mean nothing.
    """
    [program] = components.programs
    [group] = posterior.posterior(components, request).groups
    [(fold, environments)] = group.environments.items()
    by_variable = np.array([program.folded.places[node][1] for [node] in program.folded.inputs])
    columns = _planar.split(program.fold_weights()[fold]).transpose(0, 3, 1, 2)
    masses = _planar.einsum("bnkm,nskm->bns", environments[:, 0], matrices.outer(columns))
    masses = jnp.maximum(masses[:, by_variable], 0)
    if request.lower is not None:
        states = jnp.arange(masses.shape[2])
        masses *= (states >= request.lower[..., None]) & (states <= request.upper[..., None])
    return masses / jnp.maximum(masses.sum(2, keepdims=True), jnp.finfo(masses.dtype).tiny)
