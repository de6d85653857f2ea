"""The queries, as users call them. A model and a mixture of models share all of them."""

import abc
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary._compiler.queries.cross_terms import is_concrete
from squnitary._compiler.queries.posterior import Posterior
from squnitary._compiler.queries.program import Program
from squnitary.bases import Basis, Discrete
from squnitary.circuit.ir import Circuit
from squnitary.models import answers
from squnitary.models.cores import on_all_cores
from squnitary.models.request import (
    Request,
    Sets,
    chunks,
    common_rows,
    is_floating,
    mask,
    rank,
    request,
    validate,
)


class Distribution(eqx.Module):
    """Rows are (batch, variables), or (variables,) for a single row and an unbatched answer.

    A mask is boolean, (variables,) or (batch, variables). Without one, NaN marks what is missing.
    Values in unobserved places are ignored. Concrete bad input raises ValueError; under a trace,
    where nothing can be raised, its row gives NaN.
    """

    @property
    @abc.abstractmethod
    def _circuits(self) -> list[Circuit]:
        """The distinct circuits of the components."""

    @abc.abstractmethod
    def _each(self, query: Callable[[Program], Any]) -> list[tuple[Array, Any]]:
        """For each circuit, its components' log weights and their answers, stacked."""

    @property
    def bases(self) -> tuple[Basis, ...]:
        return self._circuits[0].bases

    @property
    def num_variables(self) -> int:
        return len(self.bases)

    @property
    def dtype(self) -> jnp.dtype:
        return jax.tree.leaves(self)[0].dtype

    def log_prob(self, x: ArrayLike, *, clip: float | None = None) -> Array:
        """log p(x), in nats. An impossible row gives −inf and adds nothing to a gradient.

        `clip` changes only the gradient, for training. A row that nearly cancels in some layer has
        a huge gradient below that layer, which drowns the other rows. With `clip`, no layer gets
        more than that multiple of what the root gets from the row.
        """
        if clip is not None and not clip >= 1:
            raise ValueError(
                f"clip must be at least 1, or None for the exact gradient, not {clip}."
            )
        return _unbatch(self._log_marginal(request(self._circuits[0], x, True), True, clip), x)

    def log_norm(self) -> Array:
        """log Z, computed from the weights. For a unitary model it shows the drift from 0.

        It is exact for any weights of a tree. At a sum with several inputs it leaves out the cross
        terms, which vanish while a witness's input layers are orthogonal to each other.
        `sq.check(model).u1_error` measures that.
        """
        return answers.log_norm(self)

    def log_marginal(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> Array:
        """The log probability of the observed values, with the others integrated out.

        A concrete (variables,) mask compiles a plan of its own, which is the cheapest. Masks per
        row, and traced ones, share one compilation. With bounds, each unobserved variable is
        integrated over its closed interval only.
        """
        shared = observed is True or (observed is not None and rank(observed) == 1)
        whole = request(self._circuits[0], x, observed, lower, upper)
        return _unbatch(self._log_marginal(whole, shared), x, observed, lower, upper)

    def log_conditional(self, x: ArrayLike, target: ArrayLike, given: ArrayLike) -> Array:
        """log p(x[target] | x[given]). A variable in both masks counts as given."""
        count = self.num_variables
        first, second = mask("target", target, count), mask("given", given, count)
        common_rows(first, second)
        both = (first | second)[0] if rank(target) == rank(given) == 1 else first | second
        return _given(self.log_marginal(x, both), self.log_marginal(x, given))

    def log_box(
        self,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        *,
        sets: Sets | None = None,
        x: ArrayLike | None = None,
        observed: ArrayLike | None = None,
    ) -> Array:
        """The log probability that every variable lies in its closed interval.

        Bounds may be infinite. `sets` maps discrete variables to the categories that count, as in
        {3: [0, 2]}. With `x`, the probability is conditional on its observed values.
        """
        if x is None and observed is not None:
            raise ValueError("observed says which values of x are given, so it needs x as well.")
        given = np.full(self.num_variables, np.nan) if x is None else x
        whole = request(self._circuits[0], given, observed, lower, upper, sets)
        joint = self._log_marginal(whole, shared=False)
        if x is not None:
            joint = jnp.where(answers.inside(whole) | jnp.isnan(joint), joint, -jnp.inf)
            joint = _given(joint, self.log_marginal(x, observed))
        return _unbatch(joint, x, observed, lower, upper)

    def sample(self, key: Array, n: int) -> Array:
        """(n, variables) exact samples: integers if all variables are discrete."""
        if operator.index(n) < 0:
            raise ValueError(f"The number of samples cannot be negative: {n}.")
        samples = answers.sample(self, key, operator.index(n))
        discrete = all(isinstance(basis, Discrete) for basis in self.bases)
        return samples.astype(jnp.int32) if discrete else samples

    def complete(
        self,
        key: Array,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> Array:
        """x as floats, with the unobserved values drawn from their exact conditional.

        Bounds confine the draws. Evidence of probability zero raises, or under a trace leaves NaN.
        """
        results = []
        for start, part in self._checked(request(self._circuits[0], x, observed, lower, upper)):
            rows, log_evidence = answers.complete(self, jax.random.fold_in(key, start), part)
            _require_possible(log_evidence, start)
            results.append(rows)
        return _unbatch(jnp.concatenate(results), x, observed, lower, upper)

    def posterior(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> Posterior:
        """Every variable's distribution given the observed values, and given any bounds.

        Index the result by variable for `probs`, `log_prob`, `cdf`, `quantile`, `mean` and
        `variance`, each with one entry per row, even if x is a single row.
        """
        whole = request(self._circuits[0], x, observed, lower, upper)
        validate(self._circuits, whole)
        found = answers.posterior(self, whole)
        _require_possible(found.log_evidence)
        return found

    def validate(self, x: ArrayLike, observed: ArrayLike | None = None) -> None:
        """Raise as a query would for these rows, without running one."""
        for _ in self._checked(request(self._circuits[0], x, observed)):
            pass

    def _checked(self, whole: Request) -> Iterator[tuple[int, Request]]:
        for start, part in chunks(whole):
            validate(self._circuits, part, start)
            yield start, part

    def _log_marginal(self, whole: Request, shared: bool, clip: float | None = None) -> Array:
        known = None
        if whole.lower is None and whole.allowed is None:
            if shared and is_concrete(whole.observed):
                known = tuple(whole.observed[0].tolist())
            elif _is_complete(whole):
                known = (True,) * self.num_variables
        query, results = partial(answers.log_marginal, observed=known, clip=clip), []
        for _, part in self._checked(whole):
            if results:  # let the device catch up, or every chunk would be in memory at once
                jax.block_until_ready(results[-1])
            results.append(on_all_cores(query, self, part))
        return jnp.concatenate(results) if len(results) > 1 else results[0]


def _is_complete(whole: Request) -> bool:
    if whole.observed is not None:
        return is_concrete(whole.observed) and bool(np.asarray(whole.observed).all())
    if not is_floating(whole.x):
        return True
    return is_concrete(whole.x) and not any(np.isnan(part.x).any() for _, part in chunks(whole))


def _unbatch(result: Array, *arguments: Any) -> Array:
    return result if any(rank(argument) == 2 for argument in arguments) else result[0]


def _given(joint: Array, log_evidence: Array) -> Array:
    _require_possible(log_evidence)
    return joint - log_evidence


def _require_possible(log_evidence: Array, first_row: int = 0) -> None:
    if is_concrete(log_evidence):
        for row in np.flatnonzero(np.isneginf(np.asarray(log_evidence)))[:1]:
            raise ValueError(
                f"The evidence in row {first_row + row} has probability zero, so nothing can be "
                "conditioned on it. log_marginal gives -inf for every such row."
            )
