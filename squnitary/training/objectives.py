"""What a run minimises: the likelihood's loss, or one of the user's own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from squnitary._compiler.parallel.devices import Devices
from squnitary.training.modules import real_dtype
from squnitary.training.rows import Rows, Strata, stratify
from squnitary.training.scores import Score, score_strata


@dataclass(frozen=True)
class Objective:
    """`loss(model, batch)` gives one number for each row. None is the negative log-likelihood."""

    loss: Callable[[Any, Any], jax.Array] | None = None

    def rows(self, data: Any, name: str) -> Rows:
        return Rows.of(data, name) if self.loss is None else Rows.of_any_shape(data, name)

    def stratify(self, rows: Rows, model: Any) -> Strata:
        """Only the likelihood knows what the values mean."""
        return stratify(rows, model) if self.loss is None else Strata(rows, rows[:0])

    def dtype(self, model: Any) -> np.dtype | None:
        """Of the batches. None leaves them as they are, so that labels stay integers."""
        return real_dtype(model) if self.loss is None else None

    def score(self, model: Any, strata: Strata, devices: Devices) -> Score:
        return score_strata(model, strata, devices, self.loss)


@dataclass(frozen=True)
class _Same:
    """Holds a value, and equals only a holder of that very object."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True)
class OwnLoss:
    """The user's function, checked, and given the whole module. Equal ones share compilations."""

    function: _Same
    fixed_leaves: tuple[_Same, ...]
    fixed_structure: Any
    takes_rows: bool

    @classmethod
    def of(cls, function: Any, fixed: Any, takes_rows: bool) -> "OwnLoss":
        """`fixed` is the part of the module that is not trained."""
        if not callable(function):
            raise TypeError(f"loss must be a function, not {function!r}.")
        leaves, structure = jax.tree.flatten(fixed)
        return cls(_Same(function), tuple(map(_Same, leaves)), structure, takes_rows)

    def __call__(self, trainable: Any, batch: Any) -> jax.Array:
        fixed = self.fixed_structure.unflatten([leaf.value for leaf in self.fixed_leaves])
        function = functools.partial(self.function.value, eqx.combine(trainable, fixed))
        rows = len(jax.tree.leaves(batch)[0])
        losses = jnp.asarray(function(batch) if self.takes_rows else function())
        if jnp.iscomplexobj(losses):
            raise TypeError("The loss is complex. Minimise its real part, or its modulus.")
        if losses.shape != ((rows,) if self.takes_rows else ()):
            wanted = f"one number for each of the {rows} rows" if self.takes_rows else "a scalar"
            raise ValueError(f"The loss must give {wanted}, not the shape {losses.shape}.")
        return jnp.broadcast_to(losses, (rows,))


def negative_log_prob(module: Any, batch: Any) -> jax.Array:
    """The default loss of a module that is no circuit itself."""
    return -module.log_prob(batch)
