"""The optimisers, each a chain of `parts`. All take the output of `jax.grad` as it is."""

from functools import partial
from numbers import Real

import jax
import jax.numpy as jnp
import optax

from squnitary.optim import fused
from squnitary.optim.matrixwise import leafwise, matrixwise
from squnitary.optim.parts import Pull, checked, land, retract, scale_by_matrix_rms, tangent


def landing(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.0,
    attraction: float = 1.0,
    epsilon: float = 0.5,
    pull: Pull = "after",
) -> optax.GradientTransformationExtraArgs:
    """Landing (Ablin, Vary, Gao and Absil, 2023): descend along the manifold and towards it.

        T = ½ (XX†G − XG†X)          M = X − ηT          X ← (MM†)^(−1/2) M, by a series

    Args:
        learning_rate: η, shortened for each matrix so that ‖XX† − I‖ stays below `epsilon`.
        momentum: the decay of a running mean of G; 0 for none.
        attraction: λ. The safe step is at most 1 / 2λ.
        epsilon: the width of the safe region, below 1.
        pull: "before" gives the published step, X ← X − η (T + λ (XX† − I) X). Its iterates are
            only near the manifold, so a model's queries must compute Z until `project()`.

    Raises:
        ValueError: for a setting outside its range.

    Example:
        >>> optimizer = sq.landing(0.5)
        >>> updates, state = optimizer.update(gradient, optimizer.init(model), model)
        >>> model = optax.apply_updates(model, updates)
    """
    step = land(learning_rate, attraction=attraction, epsilon=epsilon, project=False, pull=pull)
    return matrixwise(optax.chain(_momentum(momentum), tangent(), step))


def landing_pc(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: float = 0.9,
    decay: float = 0.99,
    attraction: float = 1.0,
    epsilon: float = 0.5,
    pull: Pull = "after",
) -> optax.GradientTransformationExtraArgs:
    """`landing` with momentum, one scale for each matrix, and projection past `epsilon`.

    Each matrix's tangent direction is divided by the running root mean square of its norm.

    Args:
        learning_rate: about the Frobenius length of a step, whatever the scale of the loss. Let it
            fall to zero: a constant rate keeps moving at the optimum.
        decay: the memory of the running mean square.
        momentum, attraction, epsilon, pull: as in `landing`.

    Raises:
        ValueError: for a setting outside its range.

    Example:
        >>> optimizer = sq.landing_pc(optax.linear_schedule(0.1, 0, 1000))
        >>> updates, state = optimizer.update(gradient, optimizer.init(model), model)
        >>> model = optax.apply_updates(model, updates)
    """
    step = land(learning_rate, attraction=attraction, epsilon=epsilon, pull=pull)
    scale = scale_by_matrix_rms(decay)
    rule = optax.chain(_momentum(momentum), tangent(exact=False), scale, step)
    if pull == "before" or _is_plain_zero(momentum):
        return matrixwise(rule)
    settings = fused.Settings(learning_rate, momentum, decay, attraction, epsilon)
    return leafwise(rule.init, partial(fused.update, settings))


def retraction(
    learning_rate: optax.ScalarOrSchedule, *, momentum: float = 0.9, decay: float = 0.99
) -> optax.GradientTransformationExtraArgs:
    """The direction of `landing_pc`, with its arguments, and a projection after every step.

    Example:
        >>> optimizer = sq.optim.retraction(0.1)
    """
    scale = scale_by_matrix_rms(decay)
    step = retract(learning_rate)
    return matrixwise(optax.chain(_momentum(momentum), tangent(exact=False), scale, step))


def conjugate() -> optax.GradientTransformationExtraArgs:
    """Conjugate what `jax.grad` gives. Chain it before Adam and the like, not before Landing.

    Example:
        >>> optimizer = optax.chain(sq.optim.conjugate(), optax.adam(0.01))
    """
    stateless = optax.stateless(lambda updates, _: jax.tree.map(jnp.conj, updates))
    return optax.with_extra_args_support(stateless)


def _momentum(decay: float) -> optax.GradientTransformation:
    if _is_plain_zero(decay):
        return optax.identity()
    decay = checked("momentum", decay, lambda value: 0 <= value < 1, "at least 0 and below 1")
    return optax.ema(decay, debias=False)


def _is_plain_zero(decay: float) -> bool:
    """Only then is there no running mean. An array may be traced next time, in the same state."""
    return isinstance(decay, Real) and decay == 0
