"""The amplitude of complete rows, with its phase."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import doubt, sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.scaled import Scaled, times_power_of_two
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.queries import norm, rescue
from squnitary._compiler.queries.blocks import by_blocks
from squnitary._compiler.queries.program import Components
from squnitary._compiler.queries.request import Request, to_given


@jax.jit
def log_amplitude(components: Components, request: Request) -> Array:
    """(rows,): log ψ(x) of a single model. It is complex for a real one too, whose ψ has a sign."""
    return _from_roots(components, request, _logarithm)


@jax.jit
def amplitude(components: Components, request: Request) -> Array:
    """(rows,): ψ(x) / √Z, complex. It is linear in the root's value, so also where that is zero."""
    [program] = components.programs
    log2_norm = 0.0 if program.unitary else norm.log_norm_of(program) / math.log(4)
    whole = jnp.round(jax.lax.stop_gradient(log2_norm)).astype(jnp.int32)

    def normalised(root: Scaled) -> Array:
        mantissa = _planar.join(root.value)[0, 0] * jnp.exp2(whole - log2_norm)
        value = times_power_of_two(mantissa, root.exponent[0] - whole)
        return value.astype(jnp.result_type(program.dtype, jnp.complex64))

    return _from_roots(components, request, normalised)


def _from_roots(components: Components, request: Request, read: Callable[[Scaled], Array]) -> Array:
    [program] = components.programs
    given, is_valid = to_given(components, request)
    vectors = program.schedule(Vectors(), len(request.x))
    weights = program.fold_weights()

    def redo(row: Given) -> Array:
        value, exponent = rescue.root_by_units(program, False, row)
        return read(Scaled(value[..., None], exponent))

    def block(part: Given) -> Array:
        root = sweep.root(vectors, weights, part)
        if not program.watched:
            return read(root)
        doubted = doubt.is_doubted(root, Vectors().log_mass(root))
        return rescue.redo_rows(read(root), doubted, redo, part)

    answers = by_blocks(block, vectors.rows, Given(given.evidence))
    return jnp.where(is_valid, answers, complex(jnp.nan, jnp.nan))


def _logarithm(root: Scaled) -> Array:
    mantissa = _planar.join(root.value)[0, 0]
    phase = jnp.angle(jnp.where(mantissa == 0, 1, mantissa))
    return jax.lax.complex(Vectors().log_mass(root) / 2, phase)
