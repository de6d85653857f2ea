"""Import and export of tensor networks: labelled trees, matrix product states, and quimb's.

Every import goes through `from_ttn`. quimb is optional, and only `to_quimb` imports it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from squnitary._checks import is_integer, require_room
from squnitary._compiler.host.canonical import Network
from squnitary._compiler.host.matrices import transform
from squnitary._compiler.host.tree import Leg, Node, Tree, binary, to_circuit
from squnitary.bases import Basis, Categorical
from squnitary.models import Model
from squnitary.networks.algebra import network_of, to_model

if TYPE_CHECKING:
    from quimb.tensor import TensorNetwork

Label = int | str
Inputs = Basis | Sequence[Basis] | None
Ends = dict[Label, list[Leg]]  # each label's tensors and axes: two for a bond, or else one


def from_ttn(
    tensors: Sequence[ArrayLike],
    labels: Sequence[Sequence[Label]],
    inputs: Inputs = None,
    *,
    dtype: DTypeLike | None = None,
) -> Model:
    """The normalised model of a network without loops, in any gauge and of any norm.

    It is unitary, unless that would lose rare rows. It then has free weights in the given gauge.

    Args:
        tensors: The arrays. The last is the root of the model's tree.
        labels: For each array, one label per axis. An integer is a variable, and the variables
            are 0 to n − 1. A string is a bond, which two tensors share. A bond of size 1 may be
            left open.
        inputs: The basis that indexes the variables' axes, or one each. By default `Categorical`.
        dtype: By default real if all arrays are, and as precise as JAX is set to be.

    Raises:
        ValueError: The labels, sizes or bases do not fit together, the network has a loop, or its
            state is zero or not finite.
        TypeError: A tensor does not hold numbers, or a label is neither an integer nor a string.

    Example:
        >>> left, right = np.ones((2, 3)), np.ones((3, 2))
        >>> model = sq.networks.from_ttn([left, right], [(0, "bond"), ("bond", 1)])
    """
    arrays = _as_arrays(tensors)
    axes = list(map(list, labels))
    if not arrays or len(arrays) != len(axes):
        raise ValueError(f"Got {len(arrays)} tensors and {len(axes)} lists of labels.")
    ends = _ends(arrays, axes)
    variables = {label: legs[0] for label, legs in ends.items() if not isinstance(label, str)}
    sizes = {variable: arrays[index].shape[axis] for variable, (index, axis) in variables.items()}
    bases = _bases(inputs, sizes)
    tree = Tree(_nodes(arrays, axes, ends), bases, is_canonical=False).without_constants()
    return to_model(Network(*to_circuit(tree)).faithful(dtype), dtype)


def to_ttn(model: Model) -> tuple[list[np.ndarray], list[tuple[Label, ...]]]:
    """The tensors and labels, as `from_ttn` takes them, of the normalised state of a model.

    Children come before parents. Each tensor but the root has the bond to its parent first and is
    an isometry along it, unless that would lose rare rows. Each variable has a matrix of its own.
    The argument and errors are those of `canonicalize`.

    Example:
        >>> same = sq.networks.from_ttn(*sq.networks.to_ttn(model))
    """
    return _labelled(network_of(model).faithful(np.float64))


def from_mps(
    tensors: Sequence[ArrayLike], inputs: Inputs = None, *, dtype: DTypeLike | None = None
) -> Model:
    """The model, on `sq.regions.chain`, of an MPS in any gauge and of any norm.

    Args:
        tensors: Arrays shaped (left, physical, right), with outer bonds of size 1. Site i becomes
            variable i.
        inputs, dtype: As in `from_ttn`.

    Raises:
        ValueError: A tensor has another shape or does not fit its neighbour, or as in `from_ttn`.

    Example:
        >>> model = sq.networks.from_mps([np.ones((1, 2, 3)), np.ones((3, 2, 1))])
    """
    arrays = _as_arrays(tensors)
    if not arrays:
        raise ValueError("An MPS needs at least one tensor.")
    bond = 1
    for site, array in enumerate(arrays):
        if array.ndim != 3:
            raise ValueError(
                f"Tensor {site} has shape {array.shape}, not (left, physical, right). "
                "The first and the last need an outer bond of size 1."
            )
        if len(array) != bond:
            raise ValueError(
                f"Tensor {site} has shape {array.shape}, but its left bond must have size {bond}. "
                "The axes are (left, physical, right), and the chain has open ends."
            )
        bond = array.shape[2]
    if bond != 1:
        raise ValueError(f"The last tensor has shape {arrays[-1].shape}; its right bond must be 1.")
    labels = [(f"b{site}", site, f"b{site + 1}") for site in range(len(arrays))]
    return from_ttn(arrays, labels, inputs, dtype=dtype)


def to_mps(model: Model) -> list[np.ndarray]:
    """The normalised state of a model as an MPS, with variable i at site i.

    A model on `sq.regions.chain` gives the left-canonical form, unless that would lose rare rows.
    Any other tree whose regions are runs of consecutive variables converts exactly too, with the
    product of the widths that cross a gap for its bond.

    Returns:
        Arrays shaped (left, physical, right), in double precision.

    Raises:
        ValueError: A region skips a variable, the MPS would hold more than 2²⁹ numbers, or as in
            `canonicalize`.

    Example:
        >>> bonds = [len(site) for site in sq.networks.to_mps(model)]
    """
    return _sites(binary(network_of(model).faithful(np.float64)))


def from_quimb(
    network: "TensorNetwork",
    inputs: Inputs = None,
    *,
    indices: Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
) -> Model:
    """The model of a `MatrixProductState`, or of any quimb network without loops.

    Args:
        network: A quimb `TensorNetwork`. It is left as it is.
        inputs, dtype: As in `from_ttn`.
        indices: The open index of each variable in turn. By default the network's site indices.

    Raises:
        TypeError: `network` is not quimb's.
        ValueError: `indices` is needed or does not name the open indices, or as in `from_ttn`.

    Example:
        >>> model = sq.networks.from_quimb(quimb.tensor.MPS_rand_state(8, 4))
    """
    if not hasattr(network, "tensor_map"):
        raise TypeError(f"Expected a quimb TensorNetwork, not a {type(network).__name__}.")
    if indices is None:
        indices = getattr(network, "site_inds", None)
        if indices is None:
            raise ValueError(
                f"A {type(network).__name__} does not say which index is which variable. "
                "Pass its open indices in the variables' order, as indices=[...]."
            )
    unknown = set(indices) - set(network.outer_inds())
    if unknown:
        raise ValueError(f"The network has no open index {min(unknown)!r}.")
    variables = {name: variable for variable, name in enumerate(indices)}
    if len(variables) < len(indices):
        raise ValueError("indices names one index twice.")
    tensors = list(network.fuse_multibonds())
    if all(len(variables.keys() & tensor.inds) == 1 for tensor in tensors):
        # Root an MPS at its last site, with the bond before the site, as `from_mps` does.
        tensors = [t.transpose(*sorted(t.inds, key=variables.__contains__)) for t in tensors]
        tensors.sort(key=lambda tensor: variables[tensor.inds[-1]])
    labels = [[variables.get(name, str(name)) for name in tensor.inds] for tensor in tensors]
    return from_ttn([tensor.data for tensor in tensors], labels, inputs, dtype=dtype)


def to_quimb(model: Model) -> "TensorNetwork":
    """The normalised state of a structured model, with index "k0" for variable 0 and so on.

    Returns:
        A `MatrixProductState` for a chain, and a `TensorNetworkGenVector` for any other tree.

    Raises:
        ImportError: quimb is not installed.
        ValueError: As in `canonicalize`.

    Example:
        >>> norm = sq.networks.to_quimb(model).norm()
    """
    try:
        import quimb.tensor as qtn
    except ImportError as error:
        raise ImportError("to_quimb needs quimb: pip install 'squnitary[quimb]'") from error
    tree = network_of(model).faithful(float)
    binary_tree = binary(tree)
    if _is_chain(binary_tree):
        arrays = _sites(binary_tree)
        # quimb's end tensors have no outer bond.
        arrays[0] = arrays[0][0]
        arrays[-1] = arrays[-1][..., 0]
        return qtn.MatrixProductState(arrays, shape="lpr")
    tensors = []
    prefix = qtn.rand_uuid()  # two networks that meet must not share the names of their bonds
    for array, labels in zip(*_labelled(tree), strict=True):
        names = [prefix + label if isinstance(label, str) else f"k{label}" for label in labels]
        tags = [f"I{label}" for label in labels if not isinstance(label, str)]
        tensors.append(qtn.Tensor(array, names, tags))  # pyright: ignore[reportArgumentType]
    return qtn.TensorNetwork(tensors).view_as(
        qtn.TensorNetworkGenVector,
        sites=tuple(range(model.num_variables)),
        site_tag_id="I{}",
        site_ind_id="k{}",
    )


def _labelled(tree: Tree) -> tuple[list[np.ndarray], list[tuple[Label, ...]]]:
    """`to_ttn` for a tree."""
    tensors = [np.ascontiguousarray(node.tensor) for node in tree.nodes]
    labels: list[tuple[Label, ...]] = []
    for index, node in enumerate(tree.nodes):
        below = [f"b{child}" for child in node.children] or [int(node.first)]
        labels.append((f"b{index}", *below))
    # The root has no bond above it.
    tensors[-1] = tensors[-1][0]
    labels[-1] = labels[-1][1:]
    return tensors, labels


def _as_arrays(tensors: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Checked arrays in float64 or complex128."""
    if hasattr(tensors, "tensor_map"):
        raise TypeError("This is a quimb network. Import it with sq.networks.from_quimb.")
    arrays = list(map(np.asarray, tensors))
    for index, array in enumerate(arrays):
        if array.dtype.kind not in "biufc":
            raise TypeError(f"Tensor {index} holds {array.dtype} values, not numbers.")
        if not array.size:
            raise ValueError(f"Tensor {index} is empty: it has shape {array.shape}.")
        if not np.isfinite(array).all():
            raise ValueError(f"Tensor {index} holds NaN or infinity.")
    return [array.astype(np.result_type(array, np.float64), copy=False) for array in arrays]


def _ends(arrays: list[np.ndarray], axes: list[list[Label]]) -> Ends:
    """Where each label is, once the labels and sizes are seen to fit."""
    ends = defaultdict(list)
    for index, (array, labels) in enumerate(zip(arrays, axes, strict=True)):
        if array.ndim != len(labels):
            raise ValueError(f"Tensor {index} has {array.ndim} axes but the labels {labels}.")
        for axis, label in enumerate(labels):
            if not (is_integer(label) or isinstance(label, str)):
                raise TypeError(
                    f"Tensor {index} has the label {label!r}. "
                    "Use an integer for a variable and a string for a bond."
                )
            ends[label].append((index, axis))
    for label, legs in ends.items():
        owners = [i for i, _ in legs]
        sizes = [arrays[i].shape[axis] for i, axis in legs]
        if len(legs) > (2 if isinstance(label, str) else 1):
            raise ValueError(
                f"Label {label!r} is on tensors {owners}. A variable (an integer) belongs to one "
                "tensor, and a bond (a string) to two."
            )
        if sizes[0] != sizes[-1]:
            raise ValueError(
                f"Bond {label!r} has size {sizes[0]} on tensor {owners[0]} "
                f"but {sizes[1]} on tensor {owners[1]}."
            )
        if isinstance(label, str) and len(legs) == 1 and sizes != [1]:
            raise ValueError(
                f"Bond {label!r} of tensor {owners[0]} has size {sizes[0]} and no other end. "
                "If it is a variable, label it with its number."
            )
    return ends


def _bases(inputs: Inputs, sizes: dict[int, int]) -> tuple[Basis, ...]:
    """One basis per variable, checked against the size of the variable's axis."""
    missing = set(range(max(1, len(sizes)))) - set(sizes)
    if missing:
        raise ValueError(f"No tensor has variable {min(missing)}. Number the variables from 0.")
    if inputs is None:
        return tuple(Categorical(sizes[variable]) for variable in range(len(sizes)))
    bases = (inputs,) * len(sizes) if isinstance(inputs, Basis) else tuple(inputs)
    if len(bases) != len(sizes):
        raise ValueError(f"The network has {len(sizes)} variables but inputs has {len(bases)}.")
    for variable, basis in enumerate(bases):
        if getattr(basis, "size", None) != sizes[variable]:
            raise ValueError(
                f"Variable {variable} has an axis of size {sizes[variable]}, "
                f"so it needs a basis of that size, not {basis!r}."
            )
    return bases


def _parents_first(axes: list[list[Label]], ends: Ends) -> list[tuple[int, Label | None]]:
    """Each tensor with the bond to its parent, parents first. Separate parts have a root each."""
    parent_bonds: dict[int, Label | None] = {}
    for root in reversed(range(len(axes))):
        pending: list[tuple[int, Label | None]] = [] if root in parent_bonds else [(root, None)]
        while pending:
            index, parent_bond = pending.pop()
            parent_bonds[index] = parent_bond
            for axis, label in enumerate(axes[index]):
                for other, _ in set(ends[label]) - {(index, axis)} if label != parent_bond else ():
                    if other in parent_bonds:
                        raise ValueError(
                            f"Bond {label!r}, between tensors {index} and {other}, closes a loop. "
                            "Only a network without loops is a circuit."
                        )
                    pending.append((other, label))
    return list(parent_bonds.items())


def _nodes(arrays: list[np.ndarray], axes: list[list[Label]], ends: Ends) -> list[Node]:
    """The network as a `Tree`'s nodes. What has no variable is a leaf with −1 in its place."""
    nodes: list[Node] = []
    below: dict[Label | None, int] = {}  # the node under each bond; under None, the root so far
    for index, parent_bond in reversed(_parents_first(axes, ends)):
        tensor = arrays[index][None]
        if parent_bond is not None:
            tensor = np.moveaxis(arrays[index], axes[index].index(parent_bond), 0)
        labels = [label for label in axes[index] if label != parent_bond]
        if len(labels) == 1 and not isinstance(labels[0], str):
            nodes.append(Node(tensor, (), int(labels[0])))
        else:
            # A variable that shares the tensor, or an open bond, gets an identity for a leaf.
            for label, size in zip(labels, tensor.shape[1:], strict=True):
                if label not in below:
                    below[label] = len(nodes)
                    variable = -1 if isinstance(label, str) else int(label)
                    nodes.append(Node(np.eye(size), (), variable))
            nodes.append(Node(tensor, tuple(below[label] for label in labels), -1))
        if parent_bond in below:  # separate parts are multiplied together
            nodes.append(Node(np.ones((1, 1, 1)), (below[None], len(nodes) - 1), -1))
        below[parent_bond] = len(nodes) - 1
    return nodes


def _is_chain(tree: Tree) -> bool:
    """Whether a binary tree is an MPS as it stands, with its root anywhere along it."""
    for node in tree.nodes[:-1]:
        if node.children and all(tree.nodes[child].children for child in node.children):
            return False
    return _skipped_variable(tree) is None


def _sites(tree: Tree) -> list[np.ndarray]:
    """`to_mps` for a binary tree."""
    variable = _skipped_variable(tree)
    if variable is not None:
        raise ValueError(
            f"An MPS needs regions of consecutive variables, but the model has a region that skips "
            f"variable {variable}. Use to_ttn."
        )
    cores = sorted(_cores(tree), key=lambda core: core.position)
    require_room(
        sum(core.passing_bond**2 * core.tensor.size for core in cores),
        "The MPS",
        "Compress the model first, or use to_ttn.",
    )
    sites: list[np.ndarray] = []
    waiting = None  # a matrix that belongs to the next site
    for _, tensor, passing_bond, is_site in cores:
        left, size, right = tensor.shape
        tensor = np.einsum("cd,lpr->clpdr", np.eye(passing_bond), tensor)
        tensor = tensor.reshape(passing_bond * left, size, passing_bond * right)
        if waiting is not None:
            tensor = transform(waiting, tensor)
            waiting = None
        # A tensor without a site joins the neighbour that leaves the smaller bond between them.
        if is_site:
            sites.append(tensor)
        elif tensor.shape[2] <= len(tensor) == sites[-1].shape[2]:
            sites[-1] = sites[-1] @ tensor[:, 0]
        else:
            waiting = tensor[:, 0]
    return sites


def _skipped_variable(tree: Tree) -> int | None:
    """A variable that some region of a binary tree skips."""
    sizes = tree.sizes()
    for node in tree.nodes:
        if node.children:
            left, right = node.children
            if tree.nodes[right].first != node.first + sizes[left]:
                return node.first + sizes[left]
    return None


class _Core(NamedTuple):
    """A tensor of the tree, laid on the line of the sites."""

    position: float  # its variable, or halfway between two
    tensor: np.ndarray  # (left, physical or 1, right)
    passing_bond: int  # the size of all bonds that pass over it
    is_site: bool


def _cores(tree: Tree) -> Iterator[_Core]:
    """Lay the tree along a line, each node between its children, so that no two bonds cross.

    A leaf joins its parent if it lies between that and the grandparent.
    """
    nodes = tree.nodes
    # The root's bond, of size 1, leaves on the right, unless only its left child is a leaf.
    opens_right = [bool(nodes[child].children) for child in nodes[-1].children] != [False, True]
    pending = [(tree.root, opens_right, 1)]
    while pending:
        index, parent_on_right, passing_bond = pending.pop()
        tensor, children, first = nodes[index]
        if not children:
            core = tensor.T[None] if parent_on_right else tensor[..., None]
            yield _Core(first, core, passing_bond, is_site=True)
            continue
        outer, inner = children if parent_on_right else children[::-1]
        pending.append((outer, parent_on_right, passing_bond))
        if not nodes[inner].children:
            core = transform(nodes[inner].tensor.T, tensor, 2 if parent_on_right else 1)
            core = core.transpose(1, 2, 0) if parent_on_right else core
            yield _Core(nodes[inner].first, core, passing_bond, is_site=True)
            continue
        # The bond to the parent passes over the whole inner child.
        pending.append((inner, not parent_on_right, passing_bond * len(tensor)))
        if parent_on_right:
            core = tensor.swapaxes(0, 1).reshape(tensor.shape[1], 1, -1)
        else:
            core = tensor.reshape(math.prod(tensor.shape[:2]), 1, -1)
        yield _Core(nodes[children[1]].first - 0.5, core, passing_bond, is_site=False)
