"""The one scaled number: a floating-point mantissa beside an integer power of two.

The amplitude of a thousand variables is far below the smallest float, and one unit of a layer may
trail another by more than the floats' whole range and still decide the answer. Powers of two
rescale exactly, so a `Scaled` array loses nothing to its scale, and takes no logarithm.

The exponent has the mantissa's rank and broadcasts against it, so it may be shared along any axes.

- With **an exponent for each entry**, this is floating point with an unbounded range. It is always
  right, but a contraction must align each of its terms, so it is no matrix product.
- With **an exponent shared by a layer's units**, a contraction is a plain matrix product. A unit
  that trails far enough then underflows. A `Watch` notices when that may have mattered, so that
  the caller can repeat the work with an exponent for each entry.

Everything here takes NumPy arrays and JAX arrays. To JAX's derivatives an exponent is a constant.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax.typing import DTypeLike

Array = Any  # NumPy's or JAX's, which share no static type
Axes = tuple[int, ...]
Numbers = TypeVar("Numbers")  # a pytree of arrays, such as a `Scaled`

# A *rank* is an exponent, less this where the mantissa is zero. One maximum then finds the largest
# term, or failing that the scale that the zeros would have, which their derivatives need.
_ZERO_RANK = 2**30
_LEAST_RANK = -3 * 2**28  # of a number that is not zero
_LARGEST_SHIFT = 60  # up, when terms are aligned. Only a zero can ask for more
NO_FLOOR = 2**20  # of a mantissa that is zero throughout: its products cannot underflow
_SPARE_BITS = 20  # beyond the precision: many terms may underflow, and factors may exceed 1


class Watch(NamedTuple):
    """What is known about underflow in a mantissa. Both arrays are shaped like the exponent."""

    floor: Array  # no term of the mantissa, but zeros, is below 2^floor
    is_lost: Array  # whether an underflow may have changed it, here or in anything that it read


class Scaled(NamedTuple):
    """mantissa · 2^exponent.

    Arithmetic expects mantissas whose largest entry is near 1, as `scaled` and `normalised` give
    them, or products of a few such. Its results are not normalised.
    """

    mantissa: Array
    exponent: Array
    watch: Watch | None = None

    @property
    def shared_axes(self) -> Axes:
        """The axes along which entries have one exponent."""
        sizes = zip(self.mantissa.shape, self.exponent.shape, strict=True)
        return tuple(
            axis for axis, (entries, exponents) in enumerate(sizes) if entries != exponents
        )

    def map(self, function: Callable[[Array], Array]) -> "Scaled":
        """Index, transpose or pad all its arrays alike. Shared axes must keep their length 1."""
        return jax.tree.map(function, self)

    def conj(self) -> "Scaled":
        """The complex conjugate."""
        return self._replace(mantissa=self.mantissa.conj())

    def plain(self) -> Array:
        """As floats, which may underflow or overflow."""
        return times_power_of_two(self.mantissa, self.exponent)

    def log(self) -> Array:
        """The complex logarithm. At zero it is −inf, with a zero gradient."""
        xp = namespace(self.mantissa)
        is_zero = self.mantissa == 0
        mantissa = xp.where(is_zero, 1, self.mantissa)
        mantissa = mantissa.astype(np.result_type(mantissa.dtype, np.complex64))
        logarithm = xp.log(mantissa) + self.exponent.astype(mantissa.real.dtype) * math.log(2)
        return xp.where(is_zero, -np.inf, logarithm)

    def normalised(self) -> "Scaled":
        """The same numbers, with the largest of those that share an exponent in [½, 1)."""
        sizes = size_of(self.mantissa)
        axes = self.shared_axes
        largest, *smallest = (
            _extremes(sizes, axes) if self.watch else [sizes.max(axes, keepdims=True)]
        )
        # The inverse of the two largest powers is no normal float.
        shift = namespace(sizes).minimum(exponent_of(largest), np.finfo(sizes.dtype).maxexp - 2)
        watch = self.watch and _checked(self.watch, shift, *smallest)
        return Scaled(_shifted(self.mantissa, -shift), self.exponent + shift, watch)

    def at(self, exponent: Array) -> "Scaled":
        """The same numbers beside another exponent, which is not far below that of any nonzero."""
        shift = (self.exponent - exponent).clip(max=_LARGEST_SHIFT)
        watch = self.watch and self.watch._replace(floor=self.watch.floor + shift)
        return Scaled(_shifted(self.mantissa, shift), exponent, watch)

    def shared(self, axes: Axes) -> "Scaled":
        """With one exponent along `axes`: the largest. What trails beyond the floats is lost."""
        if all(self.exponent.shape[axis] == 1 for axis in axes):
            return self
        aligned = self.at(_exponent_of_rank(self._rank().max(axes, keepdims=True)))
        if aligned.watch is None:
            return aligned
        floor, is_lost = aligned.watch
        watch = Watch(floor.min(axes, keepdims=True), is_lost.any(axes, keepdims=True))
        return aligned._replace(watch=watch)

    def sum(self, axes: Axes) -> "Scaled":
        """The sum over `axes`, which it removes."""
        aligned = self.shared(axes)
        total = aligned._replace(mantissa=aligned.mantissa.sum(axes, keepdims=True))
        return total.map(lambda array: array.squeeze(axes))

    def times(self, other: "Scaled") -> "Scaled":
        """The product, entry by entry."""
        return product(self.mantissa * other.mantissa, [self, other])

    def plus(self, other: "Scaled") -> "Scaled":
        """The sum, entry by entry."""
        xp = namespace(self.mantissa, other.mantissa)
        exponent = _exponent_of_rank(xp.maximum(self._rank(), other._rank()))
        a = self.at(exponent)
        b = other.at(exponent)
        watch = None
        if a.watch and b.watch:
            floor = xp.minimum(a.watch.floor, b.watch.floor)
            watch = Watch(floor, a.watch.is_lost | b.watch.is_lost)
        return Scaled(a.mantissa + b.mantissa, exponent, watch)

    def _rank(self) -> Array:
        is_zero = (self.mantissa == 0).all(self.shared_axes, keepdims=True)
        return namespace(is_zero).where(is_zero, self.exponent - _ZERO_RANK, self.exponent)


def scaled(
    array: Array, shared: Axes = (), exponent: Array = 0, *, watched: bool = False
) -> Scaled:
    """array · 2^exponent, normalised.

    Args:
        array: real or complex floats.
        shared: the axes along which entries get one exponent. By default each has its own.
        exponent: integers that broadcast against the result's exponent.
        watched: whether the number, and all that is computed from it, watches for underflow. That
            needs JAX's arrays.
    """
    xp = namespace(array, exponent)
    shape = [1 if axis in shared else size for axis, size in enumerate(array.shape)]
    zeros = xp.zeros(shape, np.int32)
    watch = Watch(zeros + NO_FLOOR, zeros != 0) if watched else None
    return Scaled(array, zeros + exponent, watch).normalised()


def product(mantissa: Array, factors: Sequence[Scaled]) -> Scaled:
    """The number with this mantissa, which is linear in that of each of the `factors`.

    Their exponents must broadcast against the new mantissa. Their own mantissas are not read.
    """
    exponent = sum(factor.exponent for factor in factors)
    watches = [factor.watch for factor in factors if factor.watch]
    if len(watches) < len(factors):
        return Scaled(mantissa, exponent)
    is_lost = reduce(lambda a, b: a | b, [watch.is_lost for watch in watches])
    return Scaled(mantissa, exponent, Watch(sum(watch.floor for watch in watches), is_lost))


def where(condition: Array, a: Numbers, b: Numbers) -> Numbers:
    """`a` where a condition on the leading axes holds, and `b` elsewhere."""

    def select(x: Array, y: Array) -> Array:
        aligned = condition.reshape(*condition.shape, *[1] * (x.ndim - condition.ndim))
        return namespace(condition, x, y).where(aligned, x, y)

    return jax.tree.map(select, a, b)


def einsum(subscripts: str, *operands: Scaled) -> Scaled:
    """A contraction of two or more operands, such as "ij,jk->ik". Axes of length 1 broadcast.

    It goes pair by pair: from left to right, so that calls can share their first products, unless
    another order is clearly cheaper. A pair is a matrix product if its exponents are shared along
    the summed axes. Otherwise all its terms are formed and aligned. XLA fuses that into the sum,
    but NumPy needs the memory for them.
    """
    inputs, result = subscripts.split("->")
    pending = list(zip(inputs.split(","), operands, strict=True))
    present = "".join(axis for axis in result if axis in inputs)  # the others get length 1
    for pair in _order(f"{inputs}->{present}", tuple(number.mantissa.shape for number in operands)):
        # An earlier product is last in the list, and goes first, so that its axes keep their order.
        is_first_pair = len(pending) == len(operands)
        taken = [pending.pop(place) for place in sorted(pair, reverse=True)]
        if len(taken) == 1:  # a step that sums one operand alone, which its pair does as well
            pending += taken
            continue
        (a_axes, a), (b_axes, b) = taken[::-1] if is_first_pair else taken
        needed = result + "".join(axes for axes, _ in pending)
        common_first = [axis for axis in a_axes if axis in b_axes] + list(a_axes + b_axes)
        kept = "".join(axis for axis in dict.fromkeys(common_first) if axis in needed)
        pending.append((kept, _contract_pair(a_axes, a, b_axes, b, kept)))
    [(axes, number)] = pending
    return number.map(lambda array: arranged(array, axes, result))


def arranged(array: Array, axes: str, target: str) -> Array:
    """With its `axes` in the order of `target`. Those that either lacks have length 1."""
    order = sorted(range(len(axes)), key=lambda number: target.find(axes[number]))
    sizes = dict(zip(axes, array.shape, strict=True))
    return array.transpose(order).reshape([sizes.get(axis, 1) for axis in target])


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and NumPy otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def constant(array: Array) -> Array:
    """The same values with no derivative. A NumPy array stays one."""
    return array if namespace(array) is np else jax.lax.stop_gradient(array)


def size_of(array: Array) -> Array:
    """max(|Re|, |Im|): within √2 of the modulus, and far cheaper. It has no derivative."""
    xp = namespace(array)
    array = constant(array)
    return xp.maximum(abs(array.real), abs(array.imag)) if xp.iscomplexobj(array) else abs(array)


def exponent_of(size: Array) -> Array:
    """e with 2^(e−1) ≤ size < 2^e for a positive size, and 0 for zero."""
    if namespace(size) is np:
        return np.frexp(size)[1]
    info = jnp.finfo(size.dtype)  # the exponent is read from the bits, since `frexp` is slower
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(size), f"int{info.bits}")
    return jnp.where(size > 0, (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 2), 0)


def power_of_two(exponent: Array, dtype: DTypeLike) -> jax.Array:
    """2 ** exponent exactly and real, zero where it underflows, and capped short of overflow."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 3)
    return jax.lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, info.dtype)


def times_power_of_two(value: Array, exponent: Array) -> Array:
    """value · 2^exponent, in two halves, so that it overflows or underflows as the result does."""
    half = exponent >> 1
    return _shifted(_shifted(value, half), exponent - half)


def log_mass(mass: jax.Array, exponent: jax.Array | int = 0) -> jax.Array:
    """log(mass · 4^exponent). At zero it is −inf, with a zero gradient."""
    is_zero = mass <= 0
    logarithm = jnp.log(jnp.where(is_zero, 1, mass))
    return jnp.where(is_zero, -jnp.inf, logarithm + jnp.asarray(exponent, mass.dtype) * math.log(4))


def log_square(value: jax.Array, exponent: jax.Array | int = 0) -> jax.Array:
    """log |value · 2^exponent|², as `log_mass`."""
    return log_mass(jnp.square(value.real) + jnp.square(value.imag), exponent)


def log_ratio(above: Array, below: Array) -> Array:
    """above − below, for logarithms. Where `above` is −inf, `below` gets no gradient either."""
    return above - namespace(above, below).where(above == -np.inf, constant(below), below)


def log_sum(logs: jax.Array) -> jax.Array:
    """logsumexp over the first axis, with a zero gradient where all terms are −inf."""
    if len(logs) == 1:
        return logs[0]
    largest = jax.lax.stop_gradient(logs.max(0))
    largest = jnp.where(jnp.isfinite(largest), largest, 0)
    return log_mass(jnp.exp(logs - largest).sum(0)) + largest


def _shifted(value: Array, exponent: Array) -> Array:
    """value · 2^exponent, for a power that is a float itself, or else may count as zero."""
    if namespace(value, exponent) is np:
        exponent = np.asarray(exponent, np.int32)  # which has ldexp's fast loop
        if not np.iscomplexobj(value):
            return np.ldexp(value, exponent)
        shape = np.broadcast_shapes(np.shape(value), exponent.shape)
        result: Array = np.empty(shape, np.result_type(value))
        np.ldexp(value.real, exponent, out=result.real)
        np.ldexp(value.imag, exponent, out=result.imag)
        return result
    return value * power_of_two(exponent, value.dtype)


def _exponent_of_rank(rank: Array) -> Array:
    return namespace(rank).where(rank < _LEAST_RANK, rank + _ZERO_RANK, rank)


def _extremes(sizes: jax.Array, axes: Axes) -> list[jax.Array]:
    """In one pass: the largest size, the smallest, and the smallest nonzero one if there is any."""

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
        least = jax.lax.min(a[2], b[2])
        nonzero = jax.lax.select(least > 0, least, jax.lax.max(a[2], b[2]))
        return [jax.lax.max(a[0], b[0]), jax.lax.min(a[1], b[1]), nonzero]

    found = jax.lax.reduce([sizes] * 3, list(np.array([0, np.inf, 0], sizes.dtype)), combine, axes)
    return [jax.lax.expand_dims(extreme, axes) for extreme in found]


def _checked(
    watch: Watch, shift: jax.Array, smallest: jax.Array, least_nonzero: jax.Array
) -> Watch:
    """The watch of a mantissa whose entries have these sizes, once it is divided by 2^shift.

    An underflow changes a term by less than the smallest float. So an entry is in doubt only if
    some term was that small, and the entry itself is so small that this exceeds its rounding.
    Dense weights rarely give a small entry, and sparse ones of one scale rarely a small term.
    """
    info = np.finfo(smallest.dtype)
    floor = jnp.where(least_nonzero > 0, exponent_of(least_nonzero) - 1, NO_FLOOR)
    least_normal = info.minexp + jnp.maximum(shift, 0)  # the division may underflow too
    may_underflow = jnp.minimum(watch.floor, floor) < least_normal
    is_small = (smallest == 0) | (floor < least_normal + info.nmant + _SPARE_BITS)
    return Watch(floor - shift, watch.is_lost | (may_underflow & is_small))


@lru_cache(maxsize=1024)
def _order(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> list[tuple[int, ...]]:
    """The pairs to contract, each by its places among the operands that are left."""
    search = "optimal" if len(shapes) <= 5 else "dp"
    in_turn = [(0, 1), *((0, last) for last in range(len(shapes) - 2, 0, -1))]
    cheapest, least = opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=search)
    _, given = opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=in_turn)
    return in_turn if 4 * given.opt_cost <= 5 * least.opt_cost else list(cheapest)


def _contract_pair(a_axes: str, a: Scaled, b_axes: str, b: Scaled, kept: str) -> Scaled:
    summed = "".join(axis for axis in dict.fromkeys(a_axes + b_axes) if axis not in kept)
    lengths = zip(a_axes + b_axes, a.exponent.shape + b.exponent.shape, strict=True)
    if any(axis in summed and length > 1 for axis, length in lengths):
        a = a.map(lambda array: arranged(array, a_axes, kept + summed))
        b = b.map(lambda array: arranged(array, b_axes, kept + summed))
        return a.times(b).sum(tuple(range(len(kept), len(kept + summed))))
    mantissa = _plain_pair(a_axes, a.mantissa, b_axes, b.mantissa, kept)
    a = a._replace(mantissa=None).map(lambda array: arranged(array, a_axes, kept))
    b = b._replace(mantissa=None).map(lambda array: arranged(array, b_axes, kept))
    return product(mantissa, [a, b])


def _plain_pair(a_axes: str, a: Array, b_axes: str, b: Array, kept: str) -> Array:
    if namespace(a, b) is np:
        return np.einsum(f"{a_axes},{b_axes}->{kept}", a, b, optimize=True)
    if jnp.iscomplexobj(b) and not jnp.iscomplexobj(a) and a.size > b.size:
        # A large real array, such as a one-hot one, meets the two parts and stays real.
        parts = _plain_pair(a_axes, a, f"{b_axes}z", jnp.stack([b.real, b.imag], -1), f"{kept}z")
        return jax.lax.complex(parts[..., 0], parts[..., 1])
    return jnp.einsum(f"{a_axes},{b_axes}->{kept}", a, b, precision="highest")
