"""What `model.posterior` gives: every variable's distribution in each row."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import SupportsIndex

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary._compiler import inputs
from squnitary._compiler.queries import conditional
from squnitary._compiler.queries.components import Components, most_rows
from squnitary._compiler.queries.conditional import Block, FromEnvironments, FromMarginals, Known
from squnitary._compiler.queries.posterior import GroupPosterior, PosteriorRows, all_probs
from squnitary._compiler.queries.request import Request, domains, forks, missing_and_free
from squnitary._compiler.rows import by_rows, is_concrete, join_rows, on_host, to_device
from squnitary._jax import Tree, standard_promotion
from squnitary.bases import Basis, Continuous
from squnitary.circuit.properties import witnesses
from squnitary.models.arguments import query


class Conditional(eqx.Module):
    """One variable's distribution in each row: `model.posterior(x, observed)[variable]`.

    An argument is a scalar or has one entry per row; further leading axes map over the rows again.
    Any other shape raises a ValueError. In a row that observes the variable, all the mass sits on
    the observed value.

    Example:
        >>> height = model.posterior(holes)[2]
        >>> low, high = height.quantile(np.array([[0.05], [0.95]]))  # each (rows,)
    """

    basis: Basis = eqx.field(static=True)
    known: Known
    _density: conditional.Density
    _per_row: Tree  # what `_density` reads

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

    @query
    def mean(self) -> Array:
        """(rows,)."""
        return to_device(self._ask(Block.mean))

    @query
    def variance(self) -> Array:
        """(rows,)."""
        return to_device(self._ask(Block.variance))

    @query
    def log_prob(self, value: ArrayLike) -> Array:
        """(…, rows): the log probability or log density of `value`; −inf where it is impossible."""
        return self._ask_at(Block.log_prob, value)

    @query
    def cdf(self, value: ArrayLike) -> Array:
        """(…, rows): the probability of being at most `value`."""
        return self._ask_at(Block.cdf, value)

    @query
    def quantile(self, q: ArrayLike) -> Array:
        """(…, rows): the least value whose cdf reaches `q`. Raises ValueError outside [0, 1]."""
        if is_concrete(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
            raise ValueError(f"A quantile must lie between 0 and 1, not {q}.")
        return self._ask_at(Block.quantile, q)

    def _ask(self, method: Callable[..., Array], *arguments: ArrayLike) -> Array:
        most = None
        if isinstance(self._density, FromMarginals):  # a marginal for each point
            most = most_rows(self._density.components, 1, True, len(self.basis.quadrature()[0]))
        rows = self.known, self._per_row, arguments
        return by_rows(partial(conditional.answer, method=method), self._density, rows, most)

    def _ask_at(self, method: Callable[..., Array], value: ArrayLike) -> Array:
        xp = np if is_concrete((value, self.known.values)) else jnp
        values = xp.asarray(value, self.known.values.dtype)
        rows = self.known.values.shape[0]
        if values.ndim and values.shape[-1] not in (1, rows) and rows != 1:
            raise ValueError(
                f"Expected a scalar or one value for each of {rows} rows, not shape "
                f"{values.shape}. To try several values on every row, pass them as a column: "
                "values[:, None]."
            )
        values = values * xp.ones(rows, values.dtype)
        if not values.size:
            return to_device(values)
        return to_device(self._ask(method, values.reshape(-1, rows).T).T.reshape(values.shape))


class Posterior(eqx.Module):
    """What `model.posterior` gives. Index it by variable to get that variable's `Conditional`.

    Example:
        >>> posterior = model.posterior(holes)
        >>> posterior[0].probs, posterior[2].mean(), posterior.log_evidence
    """

    _components: Components
    _request: Request
    _pieces: list[PosteriorRows]
    # Each variable's entry in the request's tables of soft evidence, or 0 if it has none there.
    _weights_at: tuple[int, ...] = eqx.field(static=True)
    _operators_at: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, components: Components, request: Request, pieces: list[PosteriorRows]):
        self._components = components
        # The caller may go on to change their own arrays.
        self._request = jax.tree.map(lambda a: a if isinstance(a, Array) else a.copy(), request)
        self._pieces = pieces
        nowhere = np.zeros((1, request.x.shape[1]), int)
        self._weights_at, self._operators_at = (
            tuple((nowhere if places is None else places)[0].tolist())
            for places in (request.allowed_at, request.operators_at)
        )

    @property
    def log_evidence(self) -> Array:
        """(rows,): the log marginal probability of what is given."""
        return to_device(self._read(lambda piece: piece.log_evidence))

    @property
    def probs(self) -> Array:
        """(rows, variables, most states): every variable's `probs`, filled up with zeros.

        Raises:
            ValueError: if a variable is continuous, or as indexing does.
        """
        circuits = self._components.circuits
        states = domains(circuits[0]).states
        for variable in np.flatnonzero(states == 0)[:1]:
            raise ValueError(f"Variable {variable} is continuous, so it has no probs.")
        is_all_apart = self._request.lower is not None or any(map(witnesses, circuits))
        apart = np.flatnonzero(np.add(self._weights_at, self._operators_at) + is_all_apart)
        columns = [jnp.pad(self[v].probs, ((0, 0), (0, states.max() - states[v]))) for v in apart]
        if len(apart) == len(self):
            return jnp.stack(columns, 1)
        probs = to_device(by_rows(all_probs, self._components, self._read(lambda piece: piece)))
        return probs.at[:, apart].set(jnp.stack(columns, 1)) if columns else probs

    def __len__(self) -> int:
        return len(self._weights_at)

    @standard_promotion
    def __getitem__(self, variable: SupportsIndex) -> Conditional:
        """Raises ValueError if the variable's distribution would need cross terms."""
        variable = operator.index(variable)
        if not -len(self) <= variable < len(self):
            raise IndexError(f"There is no variable {variable}: the model has {len(self)}.")
        variable %= len(self)
        circuit = self._components.circuits[0]
        basis = circuit.bases[variable]
        request = on_host(self._request)
        known = Known(self._read(lambda piece: piece.values[:, variable]))
        if request.lower is not None:
            known = Known(known.values, request.lower[:, variable], request.upper[:, variable])
        if entry := self._weights_at[variable]:
            place = np.s_[:, entry, : domains(circuit).states[variable]]
            weights = request.allowed[place], request.allowed_exponents[place]
            known = known._replace(weights=weights)
        if entry := self._operators_at[variable]:
            known = known._replace(operator=request.operators[:, entry])
        if self._has_interference(request.pattern, variable):
            density = FromMarginals(basis, self._components, np.int32(variable))
            log_evidence = self._read(lambda piece: piece.log_evidence)
            return Conditional(basis, known, density, (request, log_evidence))
        widths, weights, per_row = zip(*self._environments(variable), strict=True)
        return Conditional(basis, known, FromEnvironments(basis, widths, weights), per_row)

    def _has_interference(self, pattern: Request, variable: int) -> bool:
        """Whether the variable's input layers may interfere. Under a trace that is not known."""
        circuits = self._components.circuits
        above = [forks(c) for c in circuits if forks(c).scopes[variable].any()]
        if not above or not is_concrete(pattern):
            return bool(above)
        masks = missing_and_free(circuits[0], jax.device_get(pattern))
        # Every circuit is asked, since any of them may refuse.
        return max(sums.is_last_witness(*masks, variable) for sums in above)

    def _environments(self, variable: int) -> Iterator[Tree]:
        """For each group: the variable's input layers' widths, weights and environments."""
        for number, group in enumerate(on_host(self._components.groups)):
            stack, member = inputs.input_places(group.program.circuit)[variable]
            weight = group.stacked().stacks[stack.number][:, member]
            yield stack.widths, weight, self._read(partial(_member_rows, number, stack, member))

    def _read(self, part: Callable[[PosteriorRows], Tree]) -> Tree:
        return join_rows([part(piece) for piece in on_host(self._pieces)])


def _member_rows(
    group: int, stack: inputs.InputStack, member: int, piece: PosteriorRows
) -> GroupPosterior:
    log_scales, environments, exponents = piece.groups[group].by_component()
    environments = stack.entries(environments)[:, :, member]
    return GroupPosterior(log_scales, environments, stack.units(exponents)[:, :, member])
