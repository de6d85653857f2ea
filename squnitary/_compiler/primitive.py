"""One JAX primitive for every operation that has a native and a portable form.

The form is chosen as the program is lowered, so it follows the devices of the arrays or of the
mesh, and the other form is never traced. Every operand and result of the primitive starts with an
axis of independent *instances*, of length 1 in an operand that all share. `vmap` adds instances,
or rows where only they differ, so either way it stays one call.
"""

import abc
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from squnitary._compiler.native import library
from squnitary._compiler.program import BackEnd
from squnitary._jax import Tree, standard_promotion, varying_like

_ASSUMED_MEMORY = 60 << 30  # of an accelerator that is not here: JAX's share of an 80 GB card


def back_end_for(is_cpu: bool, may_be_native: bool, devices: int = 1) -> BackEnd:
    """For a program on a CPU or on an accelerator, that XLA divides among this many devices."""
    if is_cpu:
        return BackEnd("native" if may_be_native else "portable", is_divided=devices > 1)
    statistics = jax.local_devices()[0].memory_stats() or {}
    return BackEnd("portable", statistics.get("bytes_limit", _ASSUMED_MEMORY), devices > 1)


class Operation(abc.ABC):
    """A function of pytrees that gives a list of arrays. Subclasses are frozen dataclasses."""

    @abc.abstractmethod
    def shapes(self, *arguments: Any, **_: Any) -> Sequence[ShapeDtypeStruct]:
        """Of one instance's results."""

    @abc.abstractmethod
    def portable(self, back_end: BackEnd, *arguments: Any, **_: Any) -> Sequence[Array]:
        """One instance, on any device."""

    def can_be_native(self, *arguments: Any, **_: Any) -> bool:
        """Whether there is a kernel for these arguments."""
        return False

    def native(self, instances: int, *arguments: Any, **_: Any) -> Sequence[Array]:
        """All instances, on a CPU."""
        raise NotImplementedError(f"{type(self).__name__} has no kernel.")

    def plain(self, *arguments: Any, **_: Any) -> Sequence[Array]:
        """One instance, in JAX operations that all have derivatives of every order."""
        return self.portable(BackEnd(), *arguments)

    def has_rows(self, *arguments: Any, **_: Any) -> Tree:
        """For each array, whether its last axis is one of independent rows. None if none is."""
        return None

    # For each result, the axis of those rows, or None.
    result_rows: tuple[int | None, ...] = ()

    # Whether the instances of `portable` run side by side, which its loops may not allow.
    is_vectorised: bool = False

    def __call__(self, *arguments: Tree) -> list[Array]:
        results = self.on_instances(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], arguments))
        return [result.reshape(result.shape[1:]) for result in results]

    def on_instances(self, *arguments: Tree) -> list[Array]:
        leaves, structure = jax.tree.flatten(varying_like(arguments, arguments))
        return _operation_p.bind(*leaves, call=_Call(self, structure, library.is_enabled()))

    def jvp(self, arguments: Tree, tangents: Tree) -> tuple[Sequence[Array], Sequence[Any]]:
        """The results and their tangents, for all instances. None stands for a tangent of zero."""
        return differentiate(lambda *a: over_instances(self.plain, a, True), arguments, tangents)

    def transpose(self, arguments: Tree, cotangents: list[Array]) -> Tree:
        """Of a linear operation. Its linear arguments are None, as are the other cotangents."""
        raise NotImplementedError(f"{type(self).__name__} is not linear.")


class _Call(NamedTuple):
    operation: Operation
    structure: Any
    may_be_native: bool

    def __repr__(self) -> str:
        return repr(self.operation)


def differentiate(
    function: Callable[..., Tree], arguments: Tree, tangents: Tree
) -> tuple[Tree, Tree]:
    """`jax.jvp`, for tangents that may be None. Those arguments are then constants."""
    leaves, structure = jax.tree.flatten(arguments)
    flat_tangents = structure.flatten_up_to(tangents)
    varied = [number for number, tangent in enumerate(flat_tangents) if tangent is not None]

    def of_varied(*values: Array) -> Tree:
        replaced = dict(zip(varied, values, strict=True))
        return function(*structure.unflatten([replaced.get(*pair) for pair in enumerate(leaves)]))

    return jax.jvp(of_varied, [leaves[n] for n in varied], [flat_tangents[n] for n in varied])


def count_instances(arguments: Tree) -> int:
    """The length of the first axis, where that is not 1."""
    lengths = {leaf.shape[0] for leaf in jax.tree.leaves(arguments)} - {1}
    return lengths.pop() if lengths else 1


def over_instances(
    function: Callable[..., Sequence[Array]], arguments: Tree, vectorised: bool
) -> list[Array]:
    """Apply a function of one instance to all, side by side or one after the other."""
    leaves, structure = jax.tree.flatten(arguments)
    mapped = {number: leaf for number, leaf in enumerate(leaves) if leaf.shape[0] != 1}

    def one(varying: dict[int, Array]) -> list[Array]:
        values = [varying[n] if n in mapped else leaf[0] for n, leaf in enumerate(leaves)]
        return list(function(*structure.unflatten(values)))

    if not mapped:
        return [result[None] for result in one({})]
    return jax.vmap(one)(mapped) if vectorised else jax.lax.map(one, mapped)


def _one_instance(arguments: Tree) -> Tree:
    """Their shapes without the axis of instances."""
    return jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), arguments)


def _zeros(call: _Call, *leaves: Array) -> list[Array]:
    shapes = call.operation.shapes(*_one_instance(call.structure.unflatten(leaves)))
    zeros = [jnp.zeros((count_instances(leaves), *like.shape), like.dtype) for like in shapes]
    return varying_like(zeros, leaves)


def _abstract(*leaves: Any, call: _Call) -> list[Any]:
    # Tracing gives the results the mesh and the varying axes that JAX expects of them.
    return jax.make_jaxpr(partial(_zeros, call))(*leaves).out_avals


def _lower(context: Any, *operands: Any, call: _Call, is_cpu: bool = False) -> Any:
    module = context.module_context
    operation = call.operation
    # An exported program must run where the kernels are not installed.
    may_be_native = call.may_be_native and not module.lowering_parameters.for_export
    back_end = back_end_for(is_cpu, may_be_native, _count_devices(module.axis_context))

    @standard_promotion
    def run(*leaves: Array) -> Sequence[Array]:
        arguments = call.structure.unflatten(leaves)
        has_kernel = all(leaf.size for leaf in leaves) and operation.can_be_native(*arguments)
        if back_end.name == "native" and has_kernel:
            return operation.native(count_instances(leaves), *arguments)
        portable = partial(_portable, operation, back_end._replace(name="portable"))
        return over_instances(portable, arguments, operation.is_vectorised)

    def on_one_device(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]  # pyright: ignore[reportAttributeAccessIssue]

    context = context.replace(
        avals_in=on_one_device(context.avals_in), avals_out=on_one_device(context.avals_out)
    )
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _count_devices(axes: Any) -> int:
    """Among which XLA may divide an array. Inside `shard_map` its own axes do not count."""
    if not hasattr(axes, "manual_axes"):
        return getattr(axes, "num_devices", 1)
    return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)


@partial(jax.jit, static_argnums=(0, 1))
def _portable(operation: Operation, back_end: BackEnd, *arguments: Tree) -> list[Array]:
    """Jitted only so that programs which share an operation trace it once."""
    return list(operation.portable(back_end, *arguments))


@standard_promotion
def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], *, call: _Call) -> Any:
    tangents = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    results, changes = call.operation.jvp(
        call.structure.unflatten(leaves), call.structure.unflatten(tangents)
    )

    def or_zero(result: Array, change: Array | None) -> Any:
        if change is None or not jnp.issubdtype(result.dtype, jnp.inexact):
            return ad.Zero(jax.typeof(result).to_tangent_aval())
        return change

    return list(results), list(map(or_zero, results, changes))


@standard_promotion
def _transpose(cotangents: Sequence[Any], *leaves: Any, call: _Call) -> list[Array | None]:
    """The rule of a linear operation. An operand that all instances share gets their sum."""
    known = call.structure.unflatten(
        [None if ad.is_undefined_primal(leaf) else leaf for leaf in leaves]
    )
    pulled = call.operation.transpose(known, list(map(ad.instantiate_zeros, cotangents)))

    def of_leaf(leaf: Any, cotangent: Array | None) -> Array | None:
        if cotangent is None or not ad.is_undefined_primal(leaf):
            return None
        return (
            cotangent if len(cotangent) == leaf.aval.shape[0] else cotangent.sum(0, keepdims=True)
        )

    return list(map(of_leaf, leaves, call.structure.flatten_up_to(pulled)))


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> Any:
    """`vmap`'s rule: the mapped axis joins the rows if only they differ, and else the instances."""
    pairs = list(zip(leaves, axes, strict=True))
    [size] = {leaf.shape[axis] for leaf, axis in pairs if axis is not None}
    is_mapped = [axis is not None for axis in axes]
    leaves = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    has_rows = jax.tree.leaves(call.operation.has_rows(*call.structure.unflatten(leaves)))
    if has_rows and all(rows for rows, mapped in zip(has_rows, is_mapped, strict=True) if mapped):
        return _as_more_rows(call, leaves, has_rows, size)
    instances = count_instances([leaf.swapaxes(0, 1) for leaf in leaves])

    def merged(leaf: Array) -> Array:
        if leaf.shape[:2] == (1, 1):
            return leaf[0]
        leaf = jnp.broadcast_to(leaf, (size, instances, *leaf.shape[2:]))
        return leaf.reshape(size * instances, *leaf.shape[2:])

    results = _operation_p.bind(*map(merged, leaves), call=call)
    return [r.reshape(size, instances, *r.shape[1:]) for r in results], [0] * len(results)


def _as_more_rows(call: _Call, leaves: Sequence[Array], has_rows: list[bool], size: int) -> Any:
    """`leaves` are (size or 1, instances, …, rows or 1)."""
    lengths = {leaf.shape[-1] for leaf in compress(leaves, has_rows)} - {1}
    rows = lengths.pop() if lengths else 1

    def merged(leaf: Array, is_by_row: bool) -> Array:
        if not is_by_row or (len(leaf) == 1 and leaf.shape[-1] == 1):
            return leaf[0]
        leaf = jnp.moveaxis(jnp.broadcast_to(leaf, (size, *leaf.shape[1:-1], rows)), 0, -2)
        return leaf.reshape(*leaf.shape[:-2], size * rows)

    def split(result: Array, axis: int | None) -> Array:
        if axis is None:
            return result
        return result.reshape(*result.shape[: axis + 1], size, rows, *result.shape[axis + 2 :])

    axes = call.operation.result_rows
    results = _operation_p.bind(*map(merged, leaves, has_rows), call=call)
    return list(map(split, results, axes)), [None if axis is None else axis + 1 for axis in axes]


@jax.jit(static_argnames="call")
def _eagerly(*leaves: Array, call: _Call) -> list[Array]:
    return _operation_p.bind(*leaves, call=call)


def _run_now(*leaves: Array, call: _Call) -> list[Array]:
    with jax.disable_jit(False):
        return _eagerly(*leaves, call=call)


_operation_p = Primitive("squnitary")
_operation_p.multiple_results = True
_operation_p.def_impl(_run_now)
_operation_p.def_abstract_eval(_abstract)
mlir.register_lowering(_operation_p, _lower)
mlir.register_lowering(_operation_p, lambda *a, **k: _lower(*a, **k, is_cpu=True), platform="cpu")
ad.primitive_jvps[_operation_p] = _jvp
ad.primitive_transposes[_operation_p] = _transpose
batching.primitive_batchers[_operation_p] = _batch
