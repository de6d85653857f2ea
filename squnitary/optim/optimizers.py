"""The optimisers, each a chain of `parts`. All take the output of `jax.grad` as it is."""

import jax
import jax.numpy as jnp
import optax

from squnitary.optim.matrixwise import matrixwise
from squnitary.optim.parts import land, retract, scale_by_matrix_rms, tangent


def landing(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.0,
    attraction: float = 1.0,
    epsilon: float = 0.5,
) -> optax.GradientTransformation:
    """Landing (Ablin, Vary, Gao and Absil, 2023): descend along the manifold and towards it.

        Λ = ½ (XX†G − XG†X) + λ (XX† − I) X          X ← X − ηΛ

    Args:
        learning_rate: η, shortened for each matrix so that ‖XX† − I‖ stays below `epsilon`.
        momentum: the decay of a running mean of G; 0 for none.
        attraction: λ.
        epsilon: the width of the safe region, below 1.
    """
    step = land(learning_rate, attraction=attraction, epsilon=epsilon, project=False)
    return matrixwise(optax.chain(_momentum(momentum), tangent(), step))


def landing_pc(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.9,
    decay: float = 0.99,
    attraction: float = 1.0,
    epsilon: float = 0.5,
) -> optax.GradientTransformation:
    """`landing` with momentum, one scale for each matrix, and projection past `epsilon`.

    Each matrix's tangent direction is divided by the running root mean square of its norm, whose
    memory is `decay`. So `learning_rate` is about the Frobenius length of a step, whatever the
    scale of the loss. Let it fall to zero: a constant rate keeps moving at the optimum.
    """
    step = land(learning_rate, attraction=attraction, epsilon=epsilon)
    scale = scale_by_matrix_rms(decay)
    return matrixwise(optax.chain(_momentum(momentum), tangent(exact=False), scale, step))


def retraction(
    learning_rate: optax.ScalarOrSchedule, *, momentum: float = 0.9, decay: float = 0.99
) -> optax.GradientTransformation:
    """The direction of `landing_pc`, with an exact projection after every step."""
    scale, step = scale_by_matrix_rms(decay), retract(learning_rate)
    return matrixwise(optax.chain(_momentum(momentum), tangent(exact=False), scale, step))


def conjugate() -> optax.GradientTransformation:
    """Conjugate what `jax.grad` gives. Chain it before Adam and the like, not before Landing."""
    return optax.stateless(lambda updates, _: jax.tree.map(jnp.conj, updates))


def _momentum(decay: float) -> optax.GradientTransformation:
    if not 0 <= decay < 1:
        raise ValueError(f"momentum must be at least 0 and below 1, not {decay}.")
    return optax.ema(decay, debias=False) if decay else optax.identity()
