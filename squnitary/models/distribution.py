"""The queries, as users call them. A model and a mixture of models share all of them."""

import abc
import copy
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from operator import index
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim

from squnitary._checks import require_integer
from squnitary._compiler import rows as batcher
from squnitary._compiler.numbers import log_ratio, namespace
from squnitary._compiler.queries import drift, leave_one_out, likelihood, mode, posterior, sampling
from squnitary._compiler.queries.components import Components, most_rows
from squnitary._compiler.queries.request import Request, domains, forks
from squnitary._compiler.rows import Query, by_rows, is_concrete, is_on_host
from squnitary._jax import Tree
from squnitary.bases import Basis
from squnitary.circuit.properties import witnesses
from squnitary.constraints import Constraint
from squnitary.models import arguments, observables
from squnitary.models.arguments import (
    ArrayLike,
    as_mask,
    finish,
    finish_rows,
    light,
    query,
    require_possible,
)
from squnitary.models.evidence import (
    Likelihoods,
    Sets,
    checked_request,
    is_complete,
    with_exact_widths,
)
from squnitary.models.head import Head
from squnitary.models.posterior import Posterior
from squnitary.models.protocol import Trainable
from squnitary.operators.operator import Operator

# The work of some queries, as `most_rows` takes it. It decides the size of a piece.
_SLOPES = 3
_WALK = 6
_ASCENT = 100
_DOWN = 3
_SPREAD = np.uint32(0x9E3779B9)  # 2³² over the golden ratio, whose multiples stay far apart
_TYPICAL_ROWS = 16  # whose holes stand for those of a whole batch


class Distribution(Trainable):
    """Rows are (batch, variables), or (variables,) for a single row and an unbatched answer.
    Images (batch, height, width[, channels]) count as their flattened rows, and so do their masks.

    A mask is boolean, (variables,) or (batch, variables). Without one, NaN marks what is missing.
    Values in unobserved places are ignored. Bounds are scalars, or shaped like a mask.

    `sets` maps discrete variables to the categories that count, as in {3: [0, 2]}. `likelihoods`
    maps variables to soft evidence: a weight for each state, (states,) or (batch, states), or a
    positive matrix in the variable's basis, (batch or 1, size, size).

    Concrete bad input raises ValueError: a value that is no category, NaN where a value should be
    observed, bounds in the wrong order, a likelihood that is not positive, or evidence that needs
    the cross terms of a sum with several inputs. Under a trace, where nothing can be raised, its
    row gives NaN. A wrong shape always raises.

    The examples take a model of two categories and a number, its rows `x`, and `holes` with NaN.

    Attributes:
        checks_drift: True, but for the result of `assume_unitary`.
    """

    checks_drift: bool = eqx.field(static=True, default=True, kw_only=True)

    # For `_normalised`. An ordinary attribute would change the structure of the pytree.
    __slots__ = ("_settled",)

    @property
    @abc.abstractmethod
    def _components(self) -> Components:
        """The circuits and weights, as the compiler's queries take them."""

    @abc.abstractmethod
    def _within_sectors(self) -> Self:
        """With zeros in the weights themselves where charges are read as such."""

    @abc.abstractmethod
    def _conditioned(self, values: np.ndarray) -> Self:
        """`condition`, for one checked row with NaN where it is missing."""

    @abc.abstractmethod
    def _constrained(self, constraint: Constraint) -> tuple[Self | None, float]:
        """`constrain`, with None for an event of probability zero."""

    @property
    def bases(self) -> tuple[Basis, ...]:
        """One for each variable."""
        return self._circuits[0].bases

    @property
    def num_variables(self) -> int:
        """The length of a row."""
        return len(self.bases)

    @property
    def dtype(self) -> jnp.dtype:
        """Of the weights."""
        return jax.tree.leaves(self)[0].dtype

    @query
    def log_prob(self, x: ArrayLike, *, clip: float | None = None) -> Array:
        """log p(x) in nats. An impossible row gives −inf and adds nothing to a gradient.

        Args:
            x: complete rows, (batch, variables).
            clip: changes only the gradient, for training. A row that nearly cancels in some layer
                has a huge gradient below that layer, which drowns the other rows. With `clip`, no
                layer gets more than that multiple of what the root gets from the row.

        Returns:
            (batch,).

        Raises:
            ValueError: for NaN, a value that is no category, or `clip` below 1.

        Example:
            >>> gradient = jax.grad(lambda model: -model.log_prob(x).mean())(model)
        """
        if clip is not None and not clip >= 1:
            raise ValueError(
                f"clip must be at least 1, or None for the exact gradient, not {clip}."
            )
        return finish(self._ask(partial(likelihood.log_prob, clip=clip), self._request(x, True)), x)

    @query
    def log_norm(self) -> Array:
        """log Z, a scalar, computed from the weights. For a unitary model it is their drift.

        It is exact for any weights of a tree. At a sum with several inputs it leaves out the cross
        terms, which vanish while a witness's input layers are orthogonal to each other.
        `sq.check(model).u1_error` measures that.

        Example:
            >>> assert abs(model.project().log_norm()) < 1e-4
        """
        return likelihood.log_norm(self.assume_unitary()._components)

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
        """The log probability of the observed values, with the others integrated out.

        Each row costs what its own mask needs, and all masks share one compilation.

        Args:
            x: (batch, variables).
            observed: a mask, (variables,) or (batch, variables). By default, where x is not NaN.
            lower, upper: each unobserved variable is integrated over this closed interval only.
            sets, likelihoods: weigh a variable's values, whether it is observed or not.

        Returns:
            (batch,), and −inf for impossible evidence.

        Raises:
            ValueError: for bad evidence, as the class describes it.

        Example:
            >>> model.log_marginal([0, np.nan, np.nan], likelihoods={1: [0.8, 0.1, 0.1]})
        """
        logs = self._log_marginal(self._request(x, observed, lower, upper, sets, likelihoods))
        return finish(logs, x, observed, lower, upper, *(likelihoods or {}).values())

    @query
    def log_conditional(self, x: ArrayLike, target: ArrayLike, given: ArrayLike) -> Array:
        """log p(x[target] | x[given]).

        Args:
            x: (batch, variables).
            target, given: masks. A variable in both counts as given, and one in neither is ignored.

        Returns:
            (batch,).

        Raises:
            ValueError: for bad evidence, or if what is given has probability zero.

        Example:
            >>> is_label = np.arange(3) == 0
            >>> model.log_conditional(x, is_label, ~is_label)
        """
        target_mask = as_mask("target", target, self.num_variables)
        given_mask = as_mask("given", given, self.num_variables)
        arguments.common_rows(target_mask, given_mask)
        # Between Landing's steps a pruned layer is not quite I, and a discriminative loss would
        # exploit that. With their Gram matrices, the ratio is a true conditional for any weights.
        components = self._unbranched() if is_concrete(self) else self._unbranched().as_free()
        joint = self._log_marginal(self._request(x, target_mask | given_mask), components)
        evidence = self._log_marginal(self._request(x, given_mask), components)
        require_possible(evidence)
        return finish(log_ratio(joint, evidence), x, target, given)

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
        """The log probability that every variable lies in its closed interval.

        Args:
            lower, upper: scalars, (variables,) or (batch, variables). They may be infinite.
            sets: maps discrete variables to the categories that count, as in {3: [0, 2]}.
            x, observed: values to condition on, as in `log_marginal`.

        Returns:
            (batch,), and −inf where an observed value lies outside the event.

        Raises:
            ValueError: for bad evidence, or if the values in x have probability zero.

        Example:
            >>> model.log_box(upper=[np.inf, np.inf, 5.0], sets={1: [0, 2]}, x=holes)
        """
        if x is None and observed is not None:
            raise ValueError("observed says which values of x are given, so it needs x as well.")
        values = np.full(self.num_variables, np.nan) if x is None else x
        request = self._request(values, observed, lower, upper, sets)
        logs = self._ask(partial(likelihood.log_marginal, is_event=x is not None), request)
        if x is not None:
            evidence = self._log_marginal(self._request(x, observed))
            require_possible(evidence)
            logs = log_ratio(logs, evidence)
        return finish(logs, x, observed, lower, upper)

    @query
    def leave_one_out(self, x: ArrayLike) -> Array:
        """log p(xᵢ | the row's other observed values). Complete rows cost a few times `log_prob`.

        Args:
            x: (batch, variables), in which NaN marks a hole.

        Returns:
            An array shaped like x. It is NaN at holes, and where the other values are impossible.

        Raises:
            ValueError: for a bad value, or if leaving one out of a row with holes would need cross
                terms.

        Example:
            >>> most_surprising = model.leave_one_out(x).argmin(1)
        """
        request = self._request(x, None)
        may_have_holes = not is_complete(request)
        if may_have_holes and is_concrete(request):
            for circuit in filter(witnesses, self._circuits):
                forks(circuit).require_answerable_when_left_out(np.asarray(request.missing))
        ratios = partial(leave_one_out.leave_one_out, may_have_holes=may_have_holes)
        components = self._projected()
        most = most_rows(components, _SLOPES, may_have_holes, _DOWN)
        return finish_rows(by_rows(ratios, components, request, most), x)

    @query
    def sample(self, key: Array, n: int) -> Array:
        """Exact samples. A row's draw depends on the key and its place, and not on `n`.

        Args:
            key: from `jax.random.key`.
            n: the number of rows, which is static under `jit`.

        Returns:
            (n, variables): integers if all variables are discrete, and otherwise floats.

        Raises:
            ValueError: if `n` is negative, or the weights are NaN or all zero. Under a trace such
                weights give NaN, or −1 among integers, which is no category.
            TypeError: if a model with continuous variables is being differentiated.

        Example:
            >>> rows = model.sample(jax.random.key(0), 100)
        """
        if not is_symbolic_dim(n) and index(n) < 0:
            raise ValueError(f"The number of samples cannot be negative: {n}.")
        components = self._without_gradient("sample", self._projected())
        most = most_rows(components, _WALK)
        samples = by_rows(sampling.sample, (components, key), _row_numbers(n), most)
        xp = namespace(samples)
        if is_concrete(samples) and xp.isnan(samples[:, 0]).any():
            raise ValueError(
                "The weights hold NaN or infinity, or give every row the probability zero, so "
                "nothing can be drawn. If training diverged, lower its learning rate."
            )
        if domains(self._circuits[0]).states.all():
            samples = xp.fmax(samples, -1).astype(np.int32)
        return batcher.to_device(samples)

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
        """x, with the unobserved values drawn from their exact conditional.

        Args:
            key: from `jax.random.key`.
            x, observed: as in `log_marginal`.
            lower, upper, sets: confine the draws.
            likelihoods: weigh them. A variable with a matrix O is drawn from the state √O ψ that
                its measurement leaves.

        Returns:
            (batch, variables), as floats.

        Raises:
            ValueError: for bad evidence, or that of probability zero. Under a trace the holes of
                the latter stay NaN.
            TypeError: as `sample` does.

        Example:
            >>> filled = model.complete(jax.random.key(0), holes, sets={0: [1, 2]})
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        rows, log_evidence = self._complete(key, request)
        require_possible(log_evidence)
        return finish_rows(rows, x, observed, lower, upper, *(likelihoods or {}).values())

    @query
    def mode(
        self,
        x: ArrayLike,
        observed: ArrayLike | None = None,
        *,
        key: Array | None = None,
        starts: int = 4,
    ) -> Array:
        """x, with the unobserved values at a local maximum of p. It is approximate.

        The true maximum is intractable. This climbs from exact draws until no change of one
        variable gains more than rounding, and keeps each row's best.

        Args:
            x, observed: as in `log_marginal`.
            key: decides the draws; by default `jax.random.key(0)`.
            starts: how many draws to climb from. More find the true maximum more often.

        Returns:
            (batch, variables), as floats.

        Raises:
            ValueError: as `complete` does, and if `starts` is not a positive integer.

        Example:
            >>> likely = model.mode(holes, starts=16)
        """
        return finish_rows(self._mode(self._request(x, observed), key, starts), x, observed)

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
        """Every variable's distribution given the evidence, from one pass up and one down.

        Args:
            x, observed, lower, upper, sets, likelihoods: as in `log_marginal`.

        Returns:
            An object to index by variable, for `probs`, `log_prob`, `cdf`, `quantile`, `mean` and
            `variance`. Each has one entry per row, even if x is a single row.

        Raises:
            ValueError: for bad evidence, or that of probability zero.

        Example:
            >>> posterior = model.posterior(holes)
            >>> posterior[0].probs, posterior[2].mean()  # (rows, states) and (rows,)
        """
        request = self._request(x, observed, lower, upper, sets, likelihoods)
        components = _able_to_read(request, self._projected())
        most = _most_rows(components, request, 1, _DOWN)
        pieces = batcher.in_pieces(posterior.posterior, components, request, most)
        require_possible(batcher.join_rows([piece.log_evidence for piece in pieces]))
        return Posterior(components, request, pieces)

    def condition(self, x: ArrayLike, observed: ArrayLike | None = None) -> Self:
        """The distribution of one row's missing variables, in their order, given the others.

        Args:
            x, observed: one row and its mask, (variables,).

        Returns:
            A unitary model with Kronecker products, or a mixture of such.

        Raises:
            ValueError: unless there is one row, which has a missing value and is possible.
            TypeError: under a trace, since the result has other shapes.
            CircuitError: if a circuit is not structured.

        Example:
            >>> rest = model.condition([0, np.nan, np.nan])  # a model of variables 1 and 2
        """
        request = self._request(x, observed)
        arguments.require_untraced("condition", (self, request))
        if len(request.x) != 1:
            raise ValueError(f"condition takes one row, not {len(request.x):,}.")
        missing = jax.device_get(request).missing
        if not missing.any():
            raise ValueError("The row has no missing value, so no distribution would be left.")
        require_possible(self._log_marginal(request))
        return self._conditioned(np.where(missing, np.nan, np.asarray(request.x, float))[0])

    def constrain(self, constraint: Constraint) -> tuple[Self, Array]:
        """The exact distribution given that a constraint holds, and the probability that it does.

        The result is wider than this model by about the number of the constraint's states that
        cross each cut. A variable that the constraint reads gets a `Categorical` basis. Training
        the result does not keep the constraint.

        Args:
            constraint: from `sq.constraints`.

        Returns:
            A model or a mixture with every query, and log P(constraint).

        Raises:
            ValueError: if the constraint does not fit the variables, has probability zero, or is
                too wide for the tree.
            TypeError: under a trace, since the result has other shapes.
            CircuitError: if a circuit is not structured.

        Example:
            >>> low, log_p = model.constrain(sq.constraints.linear([1, 1, 0], at_most=2))
        """
        arguments.require_untraced("constrain", self)
        result, log_probability = self._constrained(constraint)
        arguments.require_possible_event(log_probability)
        assert result is not None
        return result, batcher.to_device(np.finfo(self.dtype).dtype.type(log_probability))

    @query
    def tilt(self, logits: ArrayLike) -> Head:
        """An output head: for each row, p(y) exp Σᵥ logits[row, v, yᵥ], normalised.

        It takes the place of a network's independent softmaxes or sigmoids. Whatever is impossible
        under the model stays so. Gradients reach both the logits and the weights.

        Args:
            logits: (rows, variables, most states), or (variables, most states) for unbatched
                answers. Entries past a variable's own states are ignored, and −inf rules a state
                out. For sigmoids' logits z, pass `jnp.stack([0 * z, z], -1)`.

        Raises:
            ValueError: for a wrong shape, NaN or +inf; if a variable is continuous; or if the
                circuit has a sum with several inputs.

        Example:
            >>> labels = sq.compile(sq.regions.chain(4), sq.Categorical(2), width=2)
            >>> head = labels.tilt(np.zeros((5, 4, 2)))
            >>> head.probs.shape, head.mode().shape
            ((5, 4, 2), (5, 4))
        """
        return Head(self, logits)

    @query
    def expectation(self, operator: Operator) -> Array:
        """⟨ψ|O|ψ⟩ / Z. Of a mixture it is the mean over the components.

        Args:
            operator: a sum of products of matrices, each in its variable's basis.

        Returns:
            A complex scalar.

        Raises:
            TypeError: unless it is an `sq.Operator`.
            ValueError: if a matrix does not fit its variable's basis, or a term acts on all the
                witnesses of a sum with several inputs.

        Example:
            >>> mean_of_first = model.expectation(sq.Operator([(1, {0: np.diag([0, 1, 2])})])).real
        """
        return observables.expectation(self._projected(), operator)

    @query
    def reduced_density(self, variables: Iterable[int] | int) -> Array:
        """ρ = ∫ ψψ† / Z over the other variables.

        Args:
            variables: those that stay. The first has the slowest index, as in `np.kron`.

        Returns:
            A complex matrix, which is square in the product of their bases' sizes.

        Raises:
            ValueError: past 4,096 rows, or as `expectation` does for a product over `variables`.

        Example:
            >>> rho = model.reduced_density([0, 1])  # (9, 9)
        """
        return observables.reduced_density(self._projected(), variables)

    def validate(self, x: ArrayLike, observed: ArrayLike | None = None) -> None:
        """Raise a ValueError as `log_marginal` would for these rows, without running it.

        Example:
            >>> model.validate(holes)  # before a jitted loop, where a bad row gives NaN
        """
        self._request(x, observed)

    def assume_unitary(self) -> Self:
        """The same arrays, in a model whose queries take Z to be 1 without checking.

        This is for the steps of an optimiser that keeps the weights unitary by itself. It saves the
        check's pass over the weights and the compilation of its other branch, and it gives the
        published Landing method its objective. Weights that have drifted give wrong answers. The
        result is another pytree, so call this inside the function that is differentiated.

        Example:
            >>> gradient = jax.grad(lambda m: -m.assume_unitary().log_prob(x).mean())(model)
        """
        return self._replaced(checks_drift=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)  # a copy starts without `_settled`

    def _replaced(self, **fields: object) -> Self:
        """A copy with other fields. `eqx.tree_at` does not reach the static ones."""
        result = copy.copy(self)
        vars(result).update(fields)
        return result

    @query
    def _log_likelihood(
        self, rows: Array, *, complete: bool, clip: float | None, on_manifold: bool
    ) -> Array:
        """`Trainable._log_likelihood`. Only unitary weights have a gradient that can be clipped."""
        model = self.assume_unitary() if on_manifold else self
        if not complete:
            return model.log_marginal(rows)
        return model.log_prob(rows, clip=clip if any(self.unitary_leaves()) else None)

    @light
    def _normalised(self) -> Components:
        """The components, checked for drift as `drift.settled` describes.

        The check reads every weight, which takes longer than a query of a few rows does. JAX's
        arrays never change, so a model that holds such is checked once.
        """
        leaves = jax.tree.leaves(self)
        arguments.require_resolution(self._circuits[0], leaves[0].dtype)
        arguments.require_precision(leaves[0].dtype)
        if not is_concrete(leaves) or not all(isinstance(leaf, Array) for leaf in leaves):
            return drift.settled(self._components)
        if not hasattr(self, "_settled"):
            with jax.ensure_compile_time_eval() if batcher.is_inside_jit() else nullcontext():
                settled = batcher.to_device(drift.settled(self._components))
            object.__setattr__(self, "_settled", settled)
        return self._settled

    def _projected(self) -> Components:
        """`_normalised`, for a query that `drift.normalised` does not decorate."""
        return drift.with_forks_projected(self._normalised())

    def _unbranched(self) -> Components:
        """`_projected`, for a query that reads no flag: trees that may have drifted are free."""
        components = self._projected()
        return components if components.has_drifted is None else components.as_free()

    @light
    def _request(self, *evidence: ArrayLike) -> Request:
        """Of the arguments of `log_marginal`."""
        request = checked_request(self._circuits, *evidence)
        return with_exact_widths(self._circuits[0], self.dtype, request)

    @light
    def _ask(self, function: Query, request: Request, components: Components | None = None) -> Tree:
        """The answers of a query that takes one pass up the circuit."""
        components = _able_to_read(request, components or self._normalised())
        return by_rows(function, components, request, _most_rows(components, request, 1))

    @light
    def _log_marginal(self, request: Request, components: Components | None = None) -> Array:
        if request.restricts or not is_complete(request):
            return self._ask(likelihood.log_marginal, request, components)
        request = Request(request.x, np.ones((1, self.num_variables), bool))
        return self._ask(partial(likelihood.log_prob, clip=None), request, components)

    @light
    def _without_gradient(self, name: str, tree: Tree) -> Tree:
        """A discrete draw has no slope, but a continuous one has, and it is not computed."""
        if domains(self._circuits[0]).states.all() or is_concrete(tree):
            return tree
        return arguments.refuse_gradient(name, tree)

    def _complete(self, key: Array, request: Request, draws: int = 1) -> tuple[Array, Array]:
        """Each row completed `draws` times in turn, and the log evidence of each of those."""
        components = _able_to_read(request, self._projected())
        components, request = self._without_gradient("complete", (components, request))
        numbers = _row_numbers(request.x.shape[0])
        if draws > 1:  # a draw depends on its row's number, so more draws keep the earlier ones
            numbers = (numbers[:, None] + np.arange(draws, dtype=np.uint32) * _SPREAD).ravel()
            request = _repeated(request, draws)._replace(x=request.x.repeat(draws, 0))
        most = _most_rows(components, request, _WALK)
        return by_rows(sampling.complete, (components, key), (request, numbers), most)

    def _mode(
        self, request: Request, key: Array | None, starts: int, logits: Array | None = None
    ) -> Array:
        """`mode`. With `logits` as `tilt` takes them, the request must hold their soft evidence."""
        starts = require_integer("starts", starts)
        key = jax.random.key(0) if key is None else key
        drawn, log_evidence = self._complete(key, request, starts)
        require_possible(log_evidence[::starts])
        components = self._unbranched()
        per_row = drawn, *_repeated((request.missing, logits), starts)
        rows, logs = by_rows(mode.ascend, components, per_row, most_rows(components, _ASCENT))
        xp = namespace(rows, logs)
        best = logs.reshape(-1, starts, 1).argmax(1, keepdims=True)
        return xp.take_along_axis(rows.reshape(-1, starts, rows.shape[1]), best, 1)[:, 0]


def _repeated(per_row: Tree, times: int) -> Tree:
    """Each row so many times in turn. An array of one row stands for all, and stays."""
    return jax.tree.map(lambda a: a if a.shape[0] == 1 else a.repeat(times, 0), per_row)


def _able_to_read(request: Request, components: Components) -> Components:
    """A complex operator makes a real model's matrices complex."""
    is_complex = request.operators is not None and request.operators.shape[2] == 2
    return components.as_complex() if is_complex else components


def _most_rows(components: Components, request: Request, passes: int, down: int = 0) -> int | None:
    """Of a piece. Holes can make a row 70 times as expensive, so some rows' masks are looked at."""
    if not is_concrete(request) or len(request.x) <= _TYPICAL_ROWS:
        return None
    worst = most_rows(components, passes, True, down)
    if worst >= len(request.x) or request.restricts or not all(map(is_on_host, request[:2])):
        return worst
    typical = jax.tree.map(lambda a: a[:: -(-len(a) // _TYPICAL_ROWS)], request.pattern)
    return most_rows(components, passes, typical.missing, down)


def _row_numbers(count: ArrayLike) -> ArrayLike:
    if is_symbolic_dim(count):
        return jnp.arange(count, dtype=np.uint32)
    return np.arange(index(count), dtype=np.uint32)
