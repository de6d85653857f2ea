"""Numbers that describe states: the overlap of two models, and the entanglement within one."""

import cmath
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.host.algebra import density_factors, log_inner_product
from squnitary._compiler.host.tree import Tree, aligned, binary
from squnitary._compiler.lower.channels import channel_tables, with_constants
from squnitary._compiler.lower.pairs import pair
from squnitary._compiler.queries import overlap as queries
from squnitary._compiler.rows import is_concrete
from squnitary._jax import standard_promotion
from squnitary.bases import Basis
from squnitary.models import Mixture, Model
from squnitary.models.observables import Observable, checked_variables
from squnitary.networks.algebra import network_of, require_model, to_model
from squnitary.operators import Operator
from squnitary.regions.text import describe

# In single precision, since JAX remembers how it converted an array, even once 64 bits are off.
_IDENTITY = Observable(
    (), with_constants(np.zeros(0)).astype("f4"), np.zeros((0, 1, 1), "f4"), None
)


def overlap(a: Model, b: Model, operator: Operator | None = None) -> complex | Array:
    """⟨a|O|b⟩ = ∫ conj(ψₐ) O ψ_b / √(Zₐ Z_b). Without O its squared modulus is the fidelity.

    Of concrete arguments it is a Python number, which without O has double precision. Under `jit`,
    `vmap` and `grad` it is a JAX scalar, and a traced model must be a binary tree, as `sq.compile`
    makes of any tree.

    Args:
        a, b: Structured models with the same bases and the same tree. Their widths, products and
            weights may differ. If neither is traced, so may the bond that has the root.
        operator: O, by default the identity.

    Raises:
        ValueError: The bases or the trees differ, the operator does not fit, or as in
            `canonicalize`.

    Example:
        >>> fidelity = abs(sq.networks.overlap(model, sq.compress(model, 2)[0])) ** 2
    """
    return _evaluated(a, b, operator, as_log=False)


def log_overlap(a: Model, b: Model) -> complex | Array:
    """The complex logarithm of `overlap`, which for large models can be too small for a float.

    The arguments and errors are those of `overlap`. Orthogonal models give −inf.

    Example:
        >>> log_fidelity = 2 * sq.networks.log_overlap(a, b).real
    """
    return _evaluated(a, b, None, as_log=True)


@standard_promotion
def _evaluated(a: Model, b: Model, operator: Operator | None, as_log: bool) -> complex | Array:
    require_model(a)
    require_model(b)
    require_same_bases(a.bases, b.bases)
    if operator is None and is_concrete((a, b)):
        # Compiling would take far longer than this.
        logarithm = log_inner_product(network_of(a).given, network_of(b).given)
        return logarithm if as_log else cmath.exp(logarithm)
    observable = _IDENTITY if operator is None else Observable.of(operator, [a.circuit])
    value = _contracted(*_on_one_binary_tree(a, b), observable, as_log)
    return complex(value) if is_concrete(value) else value


def _contracted(a: Model, b: Model, observable: Observable, as_log: bool) -> Array:
    """The compiled overlap. The operator's tables leave out its constant, which is added here."""
    programs = a._program, b._program
    paired = pair(programs[0].folded, programs[1].folded)
    if paired is None:
        raise ValueError(
            "With an operator, or under jit, vmap or grad, an overlap needs both models on one "
            "binary tree, with one product in each sum. sq.compile makes such a circuit of any "
            "region graph that is a tree."
        )
    terms, coefficients, matrices, constant = observable
    channels, tables = channel_tables(paired.joint, terms)
    value = queries.overlap(*programs, channels, tables, coefficients, matrices, as_log)
    if constant is None:
        return value
    return value + jnp.asarray(constant, value.dtype) * _contracted(a, b, _IDENTITY, as_log)


def _on_one_binary_tree(a: Model, b: Model) -> tuple[Model, Model]:
    """The models as the compiled overlap needs them, as far as their weights can be read."""
    with jax.ensure_compile_time_eval():
        if is_concrete(a) and not a._program.folded.is_binary_tree:
            a = to_model(binary(network_of(a).given), a.dtype)
        if is_concrete(b) and pair(a._program.folded, b._program.folded) is None:
            tree = binary(network_of(b).given)
            tree = aligned(tree, binary(network_of(a).canonical)) if is_concrete(a) else tree
            b = to_model(tree, b.dtype)
    return a, b


def require_same_bases(a: Sequence[Basis], b: Sequence[Basis]) -> None:
    """Raise a ValueError unless two models have the same variables, in the same bases."""
    if len(a) != len(b):
        raise ValueError(f"The models have {len(a)} and {len(b)} variables.")
    for variable, (basis_a, basis_b) in enumerate(zip(a, b, strict=True)):
        if basis_a != basis_b:
            raise ValueError(
                f"An overlap needs the same bases, but variable {variable} has {basis_a} in one "
                f"model and {basis_b} in the other."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Cut:
    """A split of the variables in two, as `cuts` and `entanglement` return it.

    Attributes:
        spectrum: The squared Schmidt values, (rank,), decreasing and with sum 1.
    """

    spectrum: np.ndarray
    _side: Callable[[], set[int]]  # listed on demand, so that a long chain takes linear memory

    @property
    def variables(self) -> tuple[int, ...]:
        """The side of the cut that is a region of the tree."""
        return tuple(sorted(map(int, self._side())))

    @property
    def entropy(self) -> float:
        """The von Neumann entropy in nats."""
        positive = self.spectrum[self.spectrum > 0]
        return max(0.0, float(-positive @ np.log(positive)))

    def __repr__(self) -> str:
        return f"Cut({describe(self.variables)}; entropy {self.entropy:.6g})"


def cuts(model: Model) -> list[Cut]:
    """The cut around each region of a structured model but the root, children before parents.

    The argument and errors are those of `canonicalize`.

    Example:
        >>> entropies = {cut.variables: cut.entropy for cut in sq.networks.cuts(model)}
    """
    return _cuts(network_of(model).canonical)


def entanglement(model: Model, variables: Iterable[int]) -> Cut:
    """The cut with `variables` on one side. Use `cuts` for many: it takes no longer than one.

    Args:
        model: A structured model.
        variables: A region of its tree, or all variables outside one.

    Raises:
        ValueError: `variables` is neither, or as in `canonicalize`.

    Example:
        >>> spectrum = sq.networks.entanglement(chain, range(3)).spectrum
    """
    tree = network_of(model).canonical
    side = set(variables)
    unknown = side - set(range(model.num_variables))
    if unknown:
        raise ValueError(
            f"The model has variables 0-{model.num_variables - 1}, and no {unknown.pop()!r}."
        )
    if not 0 < len(side) < model.num_variables:
        raise ValueError("A cut needs at least one variable on each side.")
    index = tree.find_cut(side)
    if index is None:
        raise ValueError(
            f"No edge of the model's tree separates {describe(sorted(side))} from the rest. "
            "sq.networks.cuts(model) lists the cuts that it has."
        )
    return _cuts(tree)[index]


def _cuts(tree: Tree) -> list[Cut]:
    """The cut above each node of a canonical tree."""
    factors = density_factors(tree)
    shape = tree.with_tensors([np.empty(0)] * len(tree.nodes))  # so that no cut keeps the tensors
    spectra = [np.linalg.norm(factors[index], axis=0) ** 2 for index in range(tree.root)]
    return [Cut(spectrum, partial(shape.variables, i)) for i, spectrum in enumerate(spectra)]


def entropy(model: Model | Mixture, variables: Iterable[int] | int) -> Array:
    """−tr ρ log ρ in nats, for `model.reduced_density(variables)`. `jit` and `grad` work.

    This is the entropy of the quantum state, not that of the distribution p. A model's state is
    pure, so its other variables have the same entropy, and the smaller of the two matrices is used.

    Args:
        model: A model, or a mixture, which is a mixed state.
        variables: One variable, or several in any order.

    Raises:
        ValueError: As `reduced_density` does.

    Example:
        >>> nats = sq.networks.entropy(model, [0, 3])
    """
    listed = checked_variables(variables, model.num_variables)
    if isinstance(model, Model):
        others = sorted(set(range(model.num_variables)) - set(listed))
        if not others:
            return jnp.zeros((), jnp.finfo(model.dtype).dtype)
        listed = min(listed, others, key=lambda side: math.prod(model.bases[v].size for v in side))
    eigenvalues = jnp.linalg.eigvalsh(model.reduced_density(listed))
    is_positive = eigenvalues > 0
    return -(eigenvalues * jnp.log(jnp.where(is_positive, eigenvalues, 1))).sum()


def mutual_information(
    model: Model | Mixture, a: Iterable[int] | int, b: Iterable[int] | int
) -> Array:
    """S(a) + S(b) − S(a, b) in nats, for the `entropy` S of two disjoint groups of variables.

    Args:
        model: As in `entropy`.
        a, b: Each is one variable, or several.

    Raises:
        ValueError: The groups share a variable, or as `reduced_density` does.

    Example:
        >>> nats = sq.networks.mutual_information(model, 0, [2, 3])
    """
    first = checked_variables(a, model.num_variables)
    second = checked_variables(b, model.num_variables)
    joint = entropy(model, first + second)
    return entropy(model, first) + entropy(model, second) - joint
