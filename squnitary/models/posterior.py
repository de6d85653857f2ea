"""What `model.posterior` gives: every variable's distribution in each row."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary._compiler.emit.doubt import least_safe_exponent
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.parallel.rows import by_rows, is_concrete, join_rows, to_device
from squnitary._compiler.queries import conditional, cross_terms
from squnitary._compiler.queries.conditional import (
    Block,
    FromEnvironments,
    FromMarginals,
    VariableRows,
)
from squnitary._compiler.queries.posterior import PosteriorRows
from squnitary._compiler.queries.program import Components
from squnitary._compiler.queries.request import Request, missing_and_free, namespace
from squnitary.bases import Basis, Continuous, Discrete
from squnitary.models.arguments import on_host


class Conditional(eqx.Module):
    """One variable's distribution in each row: `model.posterior(x, observed)[variable]`.

    An argument is a scalar or has one entry per row; further leading axes map over the rows again.
    In a row that observes the variable, all the mass sits on the observed value.
    """

    basis: Basis = eqx.field(static=True)
    known: Evidence  # of this variable alone: (rows,)
    _density: FromEnvironments | FromMarginals
    _per_row: Any  # what `_density` reads
    _for_tails: "Conditional | None" = None  # from marginals, for a model that can have such

    @property
    def nodes(self) -> Array:
        """(rows, points): values at which `masses` gives expectations of smooth functions."""
        return to_device(self._ask(Block.nodes))

    @property
    def masses(self) -> Array:
        """(rows, points): the probability of each of `nodes`."""
        return to_device(self._ask(Block.masses))

    @property
    def probs(self) -> Array:
        """(rows, states). Raises ValueError for a continuous variable."""
        if isinstance(self.basis, Continuous):
            raise ValueError(
                f"{self.basis} is continuous, so it has no probs. Use log_prob or cdf."
            )
        return self.masses

    def mean(self) -> Array:
        """(rows,)."""
        return to_device(self._ask(Block.mean))

    def variance(self) -> Array:
        """(rows,)."""
        return to_device(self._ask(Block.variance))

    def log_prob(self, value: ArrayLike) -> Array:
        """(…, rows): the log probability or log density of `value`; −inf where it is impossible."""
        return self._ask_at(Block.log_prob, value)

    def cdf(self, value: ArrayLike) -> Array:
        """(…, rows): the probability of being at most `value`."""
        return self._ask_at(Block.cdf, value)

    def quantile(self, q: ArrayLike) -> Array:
        """(…, rows): the least value whose cdf reaches `q`. Raises ValueError outside [0, 1]."""
        if is_concrete(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
            raise ValueError(f"A quantile must lie between 0 and 1, not {q}.")
        return self._ask_at(Block.quantile, q)

    def _ask(self, method: Any, arguments: Any = None) -> Any:
        query = partial(conditional.answer, basis=self.basis, method=method)
        work = len(self.basis.quadrature()[0]) * self._density.point_size
        rows = VariableRows(self.known, self._per_row, arguments)
        answer = by_rows(query, self._density, rows, work)
        if self._for_tails is None or method is not Block.log_prob or not is_concrete(answer):
            return answer
        # An environment holds a probability, not its logarithm, so one below the floats is lost.
        is_lost = np.asarray(answer) < least_safe_exponent(answer.dtype) * math.log(2)
        is_lost &= np.isnan(np.asarray(self.known.values))[:, None]
        return self._for_tails._ask(method, arguments) if is_lost.any() else answer

    def _ask_at(self, method: Any, value: ArrayLike) -> Array:
        xp = np if is_concrete(value) else jnp
        values = xp.asarray(value, self.known.values.dtype)
        rows = len(self.known.values)
        if values.ndim and values.shape[-1] not in (1, rows) and rows > 1:
            raise ValueError(
                f"Expected a scalar or one value for each of {rows} rows, not shape "
                f"{values.shape}. To try several values on every row, pass them as a column: "
                "values[:, None]."
            )
        values = values * np.ones(rows, values.dtype)
        if not values.size:
            return to_device(values)
        return to_device(self._ask(method, values.reshape(-1, rows).T).T.reshape(values.shape))


class Posterior(eqx.Module):
    """Index it by variable to get that variable's `Conditional`."""

    _components: Components
    _request: Request
    _pieces: list[PosteriorRows]
    _with_operators: frozenset[int] = eqx.field(static=True)  # variables

    @property
    def log_evidence(self) -> Array:
        """(rows,): the log marginal probability of what is given."""
        return to_device(self._read(lambda piece: piece.log_evidence))

    def __len__(self) -> int:
        return self._components.circuits[0].num_variables

    def __getitem__(self, variable: int) -> Conditional:
        """Raises ValueError if the variable's distribution would need cross terms."""
        variable = operator.index(variable)
        if not -len(self) <= variable < len(self):
            raise IndexError(f"There is no variable {variable}: the model has {len(self)}.")
        variable %= len(self)
        basis = self._components.circuits[0].bases[variable]
        request = on_host(self._request)
        known = Evidence(self._read(lambda piece: piece.values[:, variable]))
        if request.lower is not None:
            known = known._replace(
                lower=request.lower[:, variable], upper=request.upper[:, variable]
            )
        if request.allowed is not None and isinstance(basis, Discrete):
            allowed = _entry(request.allowed, request.allowed_at[0, variable])
            extra = max(basis.states - allowed.shape[1], 0)
            allowed = namespace(allowed).pad(allowed, ((0, 0), (0, extra)), constant_values=1)
            known = known._replace(allowed=allowed)
        if variable in self._with_operators:
            operators = _entry(request.operators, request.operators_at[0, variable])
            known = known._replace(operators=operators)
        # The variable is an array, so that all variables share compilations.
        density = FromMarginals(basis, self._components, np.int32(variable))
        log_evidence = self._read(lambda piece: piece.log_evidence)
        by_marginals = Conditional(basis, known, density, (request, log_evidence))
        if self._has_interference(request, variable):
            return by_marginals
        weights, per_row = self._input_nodes(variable)
        for_tails = by_marginals if self._components.watched else None
        return Conditional(basis, known, FromEnvironments(basis, weights), per_row, for_tails)

    def _has_interference(self, request: Request, variable: int) -> bool:
        circuits = self._components.circuits
        forked = [circuit for circuit in circuits if cross_terms.is_below_a_fork(circuit, variable)]
        pattern = request.pattern
        if not forked or not is_concrete(pattern):
            return bool(forked)
        missing, free = missing_and_free(circuits[0], pattern)
        # Every circuit is asked, since any of them may refuse.
        answers = [
            cross_terms.is_last_witness(each, missing.T, free.T, variable) for each in forked
        ]
        return any(answers)

    def _input_nodes(self, variable: int) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """For each of the variable's input nodes, E; and the responsibilities with G."""
        weights = []
        per_row = []
        for number, group in enumerate(self._components.groups):
            folded = group.programs[0].folded
            places: Any = layout_of(group.programs[0].circuit).places
            for node in folded.inputs[variable]:
                stack, member, start, stop = places[folded.nodes[node].layer]
                stacks = on_host([program.stacks[stack] for program in group.programs])
                bands = [own[member, start:stop] for own in stacks]
                weights.append(namespace(*bands).stack(bands))
                read = partial(_node_rows, number, *folded.places[node], stop - start)
                per_row.append(self._read(read))
        return weights, per_row

    def _read(self, part: Callable[[PosteriorRows], Any]) -> Any:
        return join_rows([part(piece) for piece in on_host(self._pieces)])


def _entry(table: Any, number: Any) -> Any:
    return namespace(table, number).take(table, number, axis=1)


def _node_rows(group: int, fold: int, index: int, width: int, piece: PosteriorRows) -> Any:
    """`width` is the node's own, which is less than the fold's if that is padded."""
    responsibilities, environments = piece.groups[group]
    return responsibilities, environments[fold][:, :, index, :width, :width]
