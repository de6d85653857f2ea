"""The amplitude of complete rows, with its phase."""

import jax
import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import doubt, sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.scaled import Scaled
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.queries import rescue
from squnitary._compiler.queries.blocks import by_blocks
from squnitary._compiler.queries.program import Components
from squnitary._compiler.queries.request import Request, to_given


@jax.jit
def log_amplitude(components: Components, request: Request) -> Array:
    """(rows,): log ψ(x) of a single model. It is complex for a real one too, whose ψ has a sign."""
    [program] = components.programs
    given, is_valid = to_given(components, request)
    vectors = program.schedule(Vectors(), len(request.x))
    weights = program.fold_weights()

    def redo(row: Given) -> Array:
        value, exponent = rescue.root_by_units(program, False, row)
        return _logarithm(Scaled(value[..., None], exponent))

    def block(part: Given) -> Array:
        root = sweep.root(vectors, weights, part)
        logs = _logarithm(root)
        if not program.watched:
            return logs
        return rescue.redo_rows(logs, doubt.is_doubted(root, logs.real), redo, part)

    logs = by_blocks(block, vectors.rows, Given(given.evidence))
    return jnp.where(is_valid, logs, complex(jnp.nan, jnp.nan))


def _logarithm(root: Scaled) -> Array:
    mantissa = _planar.join(root.value)[0, 0]
    phase = jnp.angle(jnp.where(mantissa == 0, 1, mantissa))
    return jax.lax.complex(Vectors().log_mass(root) / 2, phase)
