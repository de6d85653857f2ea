"""The queries, as users call them. A model and a mixture of models share all of them."""

import abc
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from operator import index
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from squnitary._checks import require_integer
from squnitary._compiler.parallel.rows import by_rows, in_pieces, is_concrete, join_rows, to_device
from squnitary._compiler.queries import (
    leave_one_out,
    likelihood,
    marginal,
    mode,
    norm,
    posterior,
    sampling,
)
from squnitary._compiler.queries.cross_terms import require_answerable_when_left_out
from squnitary._compiler.queries.program import Components
from squnitary._compiler.queries.request import Request, missing_and_free, namespace
from squnitary.bases import Basis, Discrete
from squnitary.circuit.ir import Circuit
from squnitary.models import drift, observables
from squnitary.models.arguments import (
    as_mask,
    checked_request,
    common_rows,
    is_complete,
    on_host,
    rank,
    refuse_gradient,
    require_possible,
    require_precision,
    require_resolution,
)
from squnitary.models.likelihoods import Likelihoods, Sets
from squnitary.models.methods import light, query
from squnitary.models.posterior import Posterior
from squnitary.models.protocol import Trainable
from squnitary.models.thin_boxes import with_exact_widths
from squnitary.operators.operator import Operator

# Measuring drift reads every weight, so it is done once for each model, which never changes.
# An attribute would become part of the model's pytree.
_normalised: dict[int, Components] = {}


class Distribution(Trainable):
    """Rows are (batch, variables), or (variables,) for a single row and an unbatched answer.

    A mask is boolean, (variables,) or (batch, variables). Without one, NaN marks what is missing.
    Values in unobserved places are ignored. Bounds are scalars, or shaped like a mask.

    `sets` maps discrete variables to the categories that count, as in {3: [0, 2]}. `likelihoods`
    maps variables to soft evidence: a weight for each state, (states,) or (batch, states), or a
    positive matrix in the variable's basis, (batch or 1, size, size).

    Concrete bad input raises ValueError. Under a trace, where nothing can be raised, its row
    gives NaN.
    """

    @property
    @abc.abstractmethod
    def _components(self) -> Components:
        """The circuits and weights, as the compiler's queries take them."""

    @property
    @abc.abstractmethod
    def _circuits(self) -> list[Circuit]:
        """The distinct circuits of the components."""

    @abc.abstractmethod
    def _conditioned(self, values: np.ndarray) -> Any:
        """`condition`, for one checked row with NaN where it is missing."""

    @property
    @abc.abstractmethod
    def num_parameters(self) -> int:
        """Entries in all weights. A complex entry counts once."""

    @property
    def bases(self) -> tuple[Basis, ...]:
        """One for each variable."""
        return self._circuits[0].bases

    @property
    def num_variables(self) -> int:
        return len(self.bases)

    @property
    def dtype(self) -> jnp.dtype:
        """Of the weights."""
        return jax.tree.leaves(self)[0].dtype

    @query
    def log_prob(self, x: ArrayLike, *, clip: float | None = None) -> Array:
        """log p(x) in nats, (batch,). An impossible row gives −inf and adds nothing to a gradient.

        Args:
            x: complete rows.
            clip: changes only the gradient, for training. A row that nearly cancels in some layer
                has a huge gradient below that layer, which drowns the other rows. With `clip`, no
                layer gets more than that multiple of what the root gets from the row.
        """
        if clip is not None and not clip >= 1:
            raise ValueError(
                f"clip must be at least 1, or None for the exact gradient, not {clip}."
            )
        request = checked_request(self._circuits, x, True)
        return finish(self._ask(partial(likelihood.log_prob, clip=clip), request), x)

    @query
    def log_norm(self) -> Array:
        """log Z, a scalar, computed from the weights. For a unitary model it is their drift.

        It is exact for any weights of a tree. At a sum with several inputs it leaves out the cross
        terms, which vanish while a witness's input layers are orthogonal to each other.
        `sq.check(model).u1_error` measures that.
        """
        return norm.log_norm(self._components)

    @query
    def log_marginal(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        sets: Sets | None = None,
        likelihoods: Likelihoods | None = None,
    ) -> Array:
        """The log probability of the observed values, (batch,), with the others integrated out.

        Each row costs what its own mask needs, and all masks share one compilation. With bounds,
        each unobserved variable is integrated over its closed interval only. Sets and likelihoods
        weigh a variable's values, whether it is observed or not.
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        logs = self._log_marginal(request)
        return finish(logs, x, observed, lower, upper, *(likelihoods or {}).values())

    @query
    def log_conditional(self, x: ArrayLike, target: ArrayLike, given: ArrayLike) -> Array:
        """log p(x[target] | x[given]), (batch,). A variable in both masks counts as given.

        Raises:
            ValueError: if what is given has probability zero.
        """
        target_mask = as_mask("target", target, self.num_variables)
        given_mask = as_mask("given", given, self.num_variables)
        common_rows(target_mask, given_mask)
        # Between Landing's steps a pruned layer is not quite I, and a discriminative loss would
        # exploit that. With their Gram matrices, the ratio is a true conditional for any weights.
        as_free = not is_concrete(self)
        joint, evidence = (
            self._log_marginal(checked_request(self._circuits, x, mask), as_free)
            for mask in (target_mask | given_mask, given_mask)
        )
        require_possible(evidence)
        return finish(joint - evidence, x, target, given)

    @query
    def log_box(
        self,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        *,
        sets: Sets | None = None,
        x: ArrayLike | None = None,
        observed: ArrayLike | None = None,
    ) -> Array:
        """The log probability that every variable lies in its closed interval, (batch,).

        Args:
            lower, upper: the bounds, which may be infinite.
            sets: maps discrete variables to the categories that count, as in {3: [0, 2]}.
            x, observed: values to condition on.

        Raises:
            ValueError: if those values have probability zero.
        """
        if x is None and observed is not None:
            raise ValueError("observed says which values of x are given, so it needs x as well.")
        values = np.full(self.num_variables, np.nan) if x is None else x
        request = self._request(values, observed, lower, upper, sets)
        logs = self._log_marginal(request)
        if x is not None:
            is_inside = by_rows(marginal.is_inside, None, request)
            evidence = self._log_marginal(checked_request(self._circuits, x, observed))
            require_possible(evidence)
            xp = namespace(logs, is_inside)
            logs = xp.where(is_inside | xp.isnan(logs), logs, -np.inf) - evidence
        return finish(logs, x, observed, lower, upper)

    @query
    def leave_one_out(self, x: ArrayLike) -> Array:
        """log p(xᵢ | the row's other observed values), shaped like x. NaN marks a hole.

        It is NaN at holes, and where the other values have probability zero. Complete rows cost a
        few times `log_prob`.

        Raises:
            ValueError: if leaving out a value of a row with holes would need cross terms.
        """
        request = checked_request(self._circuits, x, None)
        may_have_holes = not is_complete(request)
        if may_have_holes and is_concrete(request):
            for circuit in self._circuits:
                require_answerable_when_left_out(circuit, np.isnan(np.asarray(request.x)).T)
        ratios = partial(leave_one_out.leave_one_out, may_have_holes=may_have_holes)
        return finish(self._ask(ratios, request), x)

    @query
    def sample(self, key: Array, n: int) -> Array:
        """(n, variables) exact samples: integers if all variables are discrete, else floats."""
        if not is_symbolic_dim(n) and index(n) < 0:
            raise ValueError(f"The number of samples cannot be negative: {n}.")
        source = self._without_gradient("sample", self._checked_components()), key
        samples = by_rows(sampling.sample, source, _row_numbers(n))
        is_discrete = all(isinstance(basis, Discrete) for basis in self.bases)
        return to_device(samples.astype(np.int32) if is_discrete else samples)

    @query
    def complete(
        self,
        key: Array,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        sets: Sets | None = None,
        likelihoods: Likelihoods | None = None,
    ) -> Array:
        """x as floats, with the unobserved values drawn from their exact conditional.

        Bounds and sets confine the draws, and likelihoods weigh them. A variable with a matrix O is
        drawn from the state √O ψ that its measurement leaves.

        Raises:
            ValueError: for evidence of probability zero. Under a trace its holes stay NaN.
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        rows = self._complete(key, request)
        return finish(rows, x, observed, lower, upper, *(likelihoods or {}).values())

    @query
    def mode(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        key: Array | None = None,
        starts: int = 4,
    ) -> Array:
        """x as floats, with the unobserved values at a local maximum of p. It is approximate.

        The true maximum is intractable. This climbs from exact draws until no change of one
        variable gains more than rounding, and keeps each row's best.

        Args:
            x, observed: the evidence.
            key: decides the draws; by default `jax.random.key(0)`.
            starts: how many draws to climb from. More find the true maximum more often.

        Raises:
            ValueError: as `complete` does.
        """
        starts = require_integer("starts", starts)
        request = checked_request(self._circuits, x, observed)
        missing, _ = missing_and_free(self._circuits[0], request)
        best: Any = None
        for start_key in jax.random.split(jax.random.key(0) if key is None else key, starts):
            drawn = self._complete(start_key, request)
            rows, logs = self._ask(mode.ascend, (drawn, missing))
            best = (rows, logs) if best is None else _likelier(best, (rows, logs))
        return finish(best[0], x, observed)

    @query
    def posterior(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        sets: Sets | None = None,
        likelihoods: Likelihoods | None = None,
    ) -> Posterior:
        """Every variable's distribution given the observed values, and any other evidence.

        Index the result by variable for `probs`, `log_prob`, `cdf`, `quantile`, `mean` and
        `variance`, each with one entry per row, even if x is a single row.

        Raises:
            ValueError: for evidence of probability zero.
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        components = _able_to_read(request, self._checked_components())
        pieces = in_pieces(posterior.posterior, components, request)
        require_possible(join_rows([piece.log_evidence for piece in pieces]))
        # The request is kept, and the caller may go on to change their own arrays.
        request = jax.tree.map(lambda array: array.copy(), on_host(request))
        with_operators = [int(v) for v, own in (likelihoods or {}).items() if rank(own) == 3]
        restricted = frozenset(int(v) for v in (*(sets or {}), *(likelihoods or {})))
        if lower is not None or upper is not None:
            restricted = frozenset(range(self.num_variables))
        return Posterior(components, request, pieces, frozenset(with_operators), restricted)

    def condition(self, x: ArrayLike, observed: ArrayLike | None = None) -> Self:
        """The distribution of one row's missing variables, in their order, given the others.

        The result is a unitary model with Kronecker products, or a mixture of such. It has other
        shapes, so this cannot be jitted.

        Raises:
            ValueError: unless there is one row, which has a missing value and is possible.
            CircuitError: if a circuit is not structured.
        """
        request = checked_request(self._circuits, x, observed)
        if not is_concrete((self, request)):
            raise TypeError("condition changes the model's shapes, so it cannot be traced.")
        if len(request.x) != 1:
            raise ValueError(f"condition takes one row, not {len(request.x):,}.")
        missing, _ = missing_and_free(self._circuits[0], on_host(request))
        if not missing.any():
            raise ValueError("The row has no missing value, so no distribution would be left.")
        require_possible(self._log_marginal(request))
        return self._conditioned(np.where(missing, np.nan, np.asarray(request.x, float))[0])

    @query
    def expectation(self, operator: Operator) -> Array:
        """⟨ψ|O|ψ⟩ / Z, a complex scalar. Of a mixture it is the mean over the components.

        Raises:
            ValueError: if a matrix does not fit its variable's basis, or a term acts on all the
                witnesses of a sum with several inputs.
        """
        return observables.expectation(self._components, operator)

    @query
    def reduced_density(self, variables: Iterable[int] | int) -> Array:
        """ρ = ∫ ψψ† / Z over the other variables: complex, and square in the product of the bases.

        The first of `variables` has the slowest index, as in `np.kron`.

        Raises:
            ValueError: past 4,096 rows, or as `expectation` does for a product over `variables`.
        """
        return observables.reduced_density(self._components, variables)

    def validate(self, x: ArrayLike, observed: ArrayLike | None = None) -> None:
        """Raise as a query would for these rows, without running one."""
        checked_request(self._circuits, x, observed)

    @property
    def _unitary_leaves(self) -> list[bool]:  # FORWARD
        return self.unitary_leaves()

    @light
    def _log_likelihood(
        self, rows: Array, *, complete: bool, clip: float | None, on_manifold: bool
    ) -> Array:
        """`Trainable._log_likelihood`. Only unitary weights have a gradient that can be clipped."""
        if not complete:
            return self.log_marginal(rows)
        return self.log_prob(rows, clip=clip if any(self.unitary_leaves()) else None)

    @light
    def _request(self, *evidence: Any) -> Request:
        """Of the arguments of `log_marginal`."""
        request = checked_request(self._circuits, *evidence)
        return with_exact_widths(self._circuits[0], self.dtype, request)

    @light
    def _ask(self, function: Callable[..., Any], per_row: Any) -> Any:
        return by_rows(function, self._checked_components(), per_row)

    @light
    def _checked_components(self) -> Components:
        """Normalised whatever the drift, unless the weights are traced and cannot be measured."""
        leaves = jax.tree.leaves(self)
        require_resolution(self._circuits[0], leaves[0].dtype)
        require_precision(leaves[0].dtype)
        if not is_concrete(leaves):
            return self._components
        if not all(isinstance(leaf, jax.Array) for leaf in leaves):  # NumPy's arrays may change
            return drift.normalised(self._components)
        if id(self) not in _normalised:
            with jax.ensure_compile_time_eval():
                _normalised[id(self)] = drift.normalised(self._components)
            weakref.finalize(self, _normalised.pop, id(self), None)
        return _normalised[id(self)]

    @light
    def _log_marginal(self, request: Request, as_free: bool = False) -> Any:
        components = self._checked_components()
        components = components.as_free() if as_free else components
        if is_complete(request) and not request.restricts:
            everything = np.ones((1, self.num_variables), bool)
            return by_rows(
                partial(likelihood.log_prob, clip=None), components, Request(request.x, everything)
            )
        components = _able_to_read(request, components)
        return by_rows(marginal.log_marginal, components, request)

    def _without_gradient(self, name: str, arguments: Any) -> Any:
        """A discrete draw has no slope, but a continuous one has, and it is not computed."""
        is_discrete = all(isinstance(basis, Discrete) for basis in self.bases)
        return (
            arguments if is_discrete or is_concrete(arguments) else refuse_gradient(name, arguments)
        )

    def _complete(self, key: Array, request: Request) -> Any:
        components = _able_to_read(request, self._checked_components())
        components, request = self._without_gradient("complete", (components, request))
        per_row = request, _row_numbers(request.x.shape[0])
        rows, log_evidence = by_rows(sampling.complete, (components, key), per_row)
        require_possible(log_evidence)
        return rows


def finish(answer: Any, *arguments: Any) -> Array:
    """The answer as a JAX array, without its row axis if no argument had one."""
    return to_device(answer if any(rank(argument) >= 2 for argument in arguments) else answer[0])


def _able_to_read(request: Request, components: Components) -> Components:
    """A complex operator makes a real model's matrices complex."""
    is_complex = request.operators is not None and request.operators.shape[2] == 2
    return components.as_complex() if is_complex else components


def _likelier(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    """Row by row, the better of two pairs of rows and their log probabilities."""
    xp = namespace(*first, *second)
    is_second = second[1] > first[1]
    return xp.where(is_second[:, None], second[0], first[0]), xp.maximum(first[1], second[1])


def _row_numbers(count: Any) -> np.ndarray | Array:
    if is_symbolic_dim(count):
        return jnp.arange(count, dtype=np.uint32)
    return np.arange(index(count), dtype=np.uint32)
