"""Models for other libraries, which are imported only when they are asked for."""

from typing import Any

from squnitary.models.distribution import Distribution


def to_numpyro(model: Distribution) -> Any:
    """The model as a NumPyro distribution over vectors, to use as a prior or a likelihood.

    Its support is the product of the bases' domains, so NUTS can sample a continuous one.

    Args:
        model: a `Model` or a `Mixture`, which may be traced. If its arrays have leading axes, as
            `jax.vmap` gives them, those are the batch shape.

    Raises:
        TypeError: for anything else.
        ImportError: without NumPyro, which is the extra `numpyro`.

    Example:
        >>> prior = sq.to_numpyro(model)
        >>> prior.sample(jax.random.key(0), (5,)).shape, prior.event_shape
        ((5, 3), (3,))
    """
    if not isinstance(model, Distribution):
        raise TypeError(f"to_numpyro takes a Model or a Mixture, not a {type(model).__name__}.")
    from squnitary.models.for_numpyro import SquaredCircuit

    return SquaredCircuit(model)
