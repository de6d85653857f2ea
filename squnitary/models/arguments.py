"""How a public method takes its arguments and gives its answer, in the ways that JAX users expect.

Whatever a user passes as numbers becomes an array that JAX takes without changing a value. It is
checked wherever it is concrete. `evidence.py` puts a query's arguments together.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from squnitary._compiler.numbers import Array, namespace
from squnitary._compiler.rows import is_concrete, is_on_host, to_device
from squnitary._jax import Tree, standard_promotion
from squnitary.bases import Continuous
from squnitary.circuit.ir import Circuit
from squnitary.images import flattened

ArrayLike = Any  # an array, nested lists, or a table of pandas
Method = TypeVar("Method", bound=Callable[..., object])

_INT32 = np.iinfo(np.int32)
_COARSEST = 1e-4  # the spacing of numbers, as a fraction of a variable's domain


def query(method: Method) -> Method:
    """Decorate a method of a module, for `jax.jit(model.log_prob)` and for strict promotion."""
    return light(standard_promotion(method))  # pyright: ignore[reportReturnType]


def light(method: Method) -> Method:
    """Decorate a method that every query calls. Equinox takes 30 µs to bind one."""
    return cast(Method, _BoundAsPartial(method))


class _BoundAsPartial:
    """Equinox's bound method is a pytree that hashes its arrays, which `jax.jit` cannot take.

    A `Partial` is a pytree too, and is hashed by its identity. It is also quicker to make.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        if instance is None:
            return self._function
        bound = Partial(self._function, instance)
        vars(bound).update(__name__=self._function.__name__, __doc__=self._function.__doc__)
        return bound


def finish(answer: Array, *arguments: ArrayLike) -> jax.Array:
    """The answer as a JAX array, without its row axis if no argument had one."""
    return to_device(answer if any(rank(argument) >= 2 for argument in arguments) else answer[0])


def finish_rows(rows: Array, x: ArrayLike, *arguments: ArrayLike) -> jax.Array:
    """`finish`, for an answer with a value for each variable. It is shaped as images if x is."""
    return finish(rows.reshape(-1, *np.shape(x)[1:]) if rank(x) > 2 else rows, x, *arguments)


def as_numpy(name: str, value: ArrayLike) -> np.ndarray:
    """As `np.asarray`, and with NaN for the holes of pandas' nullable columns.

    Raises:
        ValueError: for a masked array, or rows of different lengths.
    """
    if np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array. Mark missing values with NaN instead.")
    try:
        array = np.asarray(value)
    except ValueError:
        _require_equal_lengths(name, value)
        raise
    if array.dtype != object or not array.ndim:
        return array
    if hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    kinds = set(map(type, array.flat))
    if kinds <= {bool, np.bool}:
        return array.astype(bool)
    if all(issubclass(kind, Real | np.bool) for kind in kinds):
        return array.astype(float)
    if array.ndim == 1:
        _require_equal_lengths(name, array)
    return array


def as_rows(name: str, value: ArrayLike, count: int, allow_scalar: bool = False) -> Array:
    """Real numbers as (rows or 1, count): in NumPy, unless they are traced or on an accelerator."""
    if not is_concrete(value):
        value = jnp.asarray(value)
    elif is_on_host(value):  # in JAX each operation would be traced or compiled
        value = as_numpy(name, value)
        if value.dtype == np.longdouble or _would_wrap(value):
            value = value.astype(float)
        value = in_native_order(value)
    if value.dtype.kind in "cOSUmM":
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}.")
    if allow_scalar and value.ndim == 0:
        value = namespace(value).broadcast_to(value, (count,))
    if value.ndim > 2 and math.prod(value.shape[1:]) == count:
        value = flattened(name, value)
    if value.ndim not in (1, 2) or value.shape[-1] != count:
        raise ValueError(
            f"{name} has shape {value.shape}, but the model has {count} variables: expected "
            f"(rows, {count}) or ({count},), with one column per variable."
        )
    return value if value.ndim == 2 else value[None]


def in_native_order(array: np.ndarray) -> np.ndarray:
    """In this machine's byte order, which is the only one that JAX takes."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_mask(name: str, value: ArrayLike, count: int) -> Array:
    """A mask as (rows or 1, variables)."""
    value = as_rows(name, value, count)
    if value.dtype != bool:
        raise ValueError(f"{name} must be a boolean mask over the variables, not {value.dtype}.")
    return value


def common_rows(*arrays: Array) -> int:
    """The number of rows of arrays that each have all or one. None counts as one."""
    lengths = {array.shape[0] for array in arrays if array is not None} - {1}
    if len(lengths) > 1:
        raise ValueError(f"The arguments have different numbers of rows: {sorted(lengths)}.")
    return lengths.pop() if lengths else 1


def rank(value: object) -> int:
    """`np.ndim`, also for lists that hold tracers."""
    return 1 + rank(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)  # pyright: ignore


def require_possible(log_evidence: Array) -> None:
    """Raise a ValueError for the first concrete row whose evidence has probability zero."""
    if is_concrete(log_evidence) and (log_evidence == -np.inf).any():
        raise ValueError(
            f"The evidence in row {(log_evidence == -np.inf).argmax()} has probability zero, so "
            "nothing can be conditioned on it. log_marginal gives -inf for every such row."
        )


def require_possible_event(log_probability: float) -> None:
    """Raise a ValueError if a constraint has probability zero."""
    if log_probability == -np.inf:
        raise ValueError(
            "The model gives probability zero to every row that satisfies the constraint, so "
            "nothing can be conditioned on it."
        )


def require_untraced(name: str, tree: Tree) -> None:
    """Raise a TypeError under a trace, for a method that runs on the host."""
    if not is_concrete(tree):
        raise TypeError(f"{name} changes the model's shapes, so it cannot be traced.")


def require_precision(dtype: np.dtype) -> None:
    """Raise a ValueError for 64-bit weights while JAX has 64 bits off, and would round them."""
    single = jax.dtypes.canonicalize_dtype(dtype)
    if single != dtype:
        raise ValueError(
            f"The weights are {dtype}, but JAX's 64-bit mode is off. Set JAX_ENABLE_X64=1, call "
            'jax.config.update("jax_enable_x64", True), or round them with '
            f'jax.tree.map(lambda w: jnp.asarray(np.asarray(w), "{single}"), model).'
        )


@lru_cache(maxsize=64)
def require_resolution(circuit: Circuit, dtype: np.dtype) -> None:
    """Raise a ValueError if a continuous variable lies too far from zero for the dtype.

    Values, bounds and draws are held in the weights' precision. Far from zero, neighbouring numbers
    can be so far apart that the basis functions change between them.
    """
    for basis in dict.fromkeys(circuit.bases):
        if not isinstance(basis, Continuous):
            continue
        edges = basis.edges()
        length = edges[-1] - edges[0]
        if np.isinf(basis.high - basis.low):  # whose outer panels may lie very far out
            edges = np.quantile(edges, [0.25, 0.75])
            length = 2 * (edges[1] - edges[0])
        spacing = np.spacing(np.finfo(dtype).dtype.type(np.abs(edges).max()))
        if not spacing <= _COARSEST * length:
            single = " Or use 64-bit weights." if np.finfo(dtype).bits < 64 else ""
            raise ValueError(
                f"Variable {circuit.bases.index(basis)} has the basis {basis!r}, where "
                f"{np.finfo(dtype).dtype} numbers are {spacing:.3g} apart, so its values would be "
                f"rounded too coarsely. Subtract {edges[0]:.10g} from the values and from the "
                f"basis: sq.Model.from_layer_weights takes the same weights.{single}"
            )


def refuse_gradient(name: str, arguments: Tree) -> Tree:
    """The arguments, which raise a TypeError if they are being differentiated."""
    identity = jax.custom_jvp(lambda tree: tree)

    def refuse(primals: Tree, tangents: Tree) -> Tree:
        if all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents)):
            return primals[0], tangents[0]
        raise TypeError(
            f"{name} has no gradient: its continuous draws depend on discrete choices too. Pass "
            "jax.lax.stop_gradient(model) and constant rows to treat the draws as data, or use "
            "posterior(x)[variable].quantile(u), which has the pathwise gradient."
        )

    identity.defjvp(refuse, symbolic_zeros=True)
    return identity(arguments)


def _would_wrap(array: np.ndarray) -> bool:
    """Whether it holds integers that JAX's 32 bits would change."""
    if array.dtype.kind not in "iu" or np.can_cast(array.dtype, np.int32) or not array.size:
        return False
    return array.min() < _INT32.min or array.max() > _INT32.max


def _require_equal_lengths(name: str, rows: ArrayLike) -> None:
    lengths = [len(row) if hasattr(row, "__len__") else 1 for row in rows]
    for number, length in enumerate(lengths):
        if length != lengths[0]:
            raise ValueError(
                f"{name} is ragged: row 0 has {lengths[0]} values, and row {number} has {length}. "
                "Give every row one value for each variable, with NaN where it is missing."
            ) from None
