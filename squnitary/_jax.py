"""What the package needs in order to behave well inside a caller's JAX settings and meshes."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

P = ParamSpec("P")
T = TypeVar("T")

Tree = Any  # a pytree of arrays


def standard_promotion(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that JAX or a user calls, so that it may mix ranks and dtypes.

    The package's arithmetic follows NumPy's rules, whatever the caller has set for theirs. JAX
    calls a derivative's rule long after the function has returned, so a rule needs this too.
    """

    @wraps(function)
    def wrapped(*arguments: P.args, **options: P.kwargs) -> T:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*arguments, **options)

    return wrapped


def varying_like(tree: T, others: Tree) -> T:
    """`tree`, declared to vary wherever any array of `others` does.

    Inside `shard_map`, a type says along which mesh axes its array differs between devices, and a
    loop's state must keep its type. So zeros are declared to vary as the rows do, before a loop
    fills them. Elsewhere this does nothing.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))
    if not axes:
        return tree

    def declare(leaf: Array) -> Array:
        return jax.lax.pcast(leaf, tuple(sorted(axes - _varying_axes(leaf))), to="varying")

    return jax.tree.map(declare, tree)


def factorised(factorise: Callable[[Array], T], stack: Array) -> T:
    """Apply a routine such as `eigh` to the matrices (…, rows, columns).

    On a CPU they go one at a time. A batched call there holds one of XLA's threads while it waits
    for the others, so as many such calls at once as there are threads would wait for ever.
    """

    def one_at_a_time(stack: Array) -> T:
        factors = jax.lax.map(factorise, stack.reshape(-1, *stack.shape[-2:]))
        return jax.tree.map(lambda part: part.reshape(*stack.shape[:-2], *part.shape[1:]), factors)

    return jax.lax.platform_dependent(stack, cpu=one_at_a_time, default=factorise)


def _varying_axes(leaf: object) -> frozenset[str]:
    if not isinstance(leaf, jax.core.Tracer):  # pyright: ignore[reportAttributeAccessIssue]
        return frozenset()
    return jax.typeof(leaf).manual_axis_type.varying
