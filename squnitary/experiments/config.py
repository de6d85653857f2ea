"""Every key of an experiment, with its type and default. docs/configuration.md explains them.

The sections of bases and of kinds of sum are made from those classes' own fields.
"""

# A type checker cannot follow the unions of sections that are made when this file runs.
# pyright: reportInvalidTypeForm=false

import dataclasses
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, defstruct, field

from squnitary import bases, layers
from squnitary.circuit.products import PRODUCTS

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Width = Count | Annotated[list[Count], Meta(min_length=1)]
Optimizer = Literal[
    "landing_pc", "landing", "retraction", "landing_pc_plain", "landing_plain", "adam"
]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A mapping in the YAML file. Unknown keys are refused."""


class Data(Section, frozen=True):
    """The `data` section: which rows to use, and how to split them.

    Attributes:
        name: A built-in or downloadable data set.
        path: A .npy, .npz or IDX file, a folder of IDX files, or CIFAR-10's binary archive. `name`
            or `path` is required.
        test_path: A file of test rows.
        shape: The height, width and perhaps channels of images that are stored as flat rows.
        rows: The size of a random subset, validation rows included.
        validation: A count or a fraction of the training rows to hold out.
        missing: The fraction of training and validation values to remove at random.
        color: "ycocg" applies `sq.images.to_ycocg`.
        patch: The side of the patches that become the rows, once the images are split.
        flip, shift: Augment the training images, as in `sq.images.Batches`.
        seed: Decides the subset, the validation rows, the removed values and the augmentation.

    Example:
        >>> load_dataset(Data(name="digits", validation=0)).train.read().shape
        (1437, 64)
    """

    name: Literal["digits", "mnist", "fashion_mnist", "cifar10", "rings", "spiral"] | None = None
    path: str | None = None
    test_path: str | None = None
    shape: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=3)] | None = None
    rows: Count | None = None
    validation: Natural | Fraction | None = None
    missing: Fraction = 0.0
    color: Literal["rgb", "ycocg"] = "rgb"
    patch: Count | None = None
    flip: bool = False
    shift: Natural = 0
    seed: Seed = 0

    def __post_init__(self) -> None:
        if self.name is None and self.path is None:
            raise ValueError("Give a `name` or a `path`")
        if self.path is not None and self.name in ("digits", "rings", "spiral"):
            raise ValueError(f"{self.name} is built in. Remove `path`, or set `name` to null")


def _one_of(kinds: Mapping[str, list[tuple]]) -> Any:
    """A section whose key `kind` says which others it has, each as (name, type[, default])."""
    options: dict[str, Any] = {"bases": (Section,), "tag_field": "kind", "kw_only": True}
    sections = [defstruct(kind, keys, tag=kind, **options) for kind, keys in kinds.items()]
    return reduce(operator.or_, sections)


def kind_of(section: Struct) -> Any:
    """The value of its key `kind`."""
    return section.__struct_config__.tag


def _keys_of(built_in: type) -> list[tuple]:
    """The keys of a basis or a kind of sum. None stands for a value to measure on the data."""
    keys = []
    for member in filter(lambda member: member.init, dataclasses.fields(built_in)):
        kind = Count if member.type is int else member.type
        if member.name == "masses":
            keys.append(
                ("masses", Literal["uniform", "histogram"] | tuple[Positive, ...], "uniform")
            )
        elif member.name in MEASURED:
            keys.append((member.name, kind | None, None))  # pyright: ignore[reportOperatorIssue]
        else:
            keys.append((member.name, kind))
    return keys


MEASURED = "states", "low", "high", "center", "scale"

# Each graph is made by the function of that name in `sq.regions`, with these keys as its options.
IMAGE_GRAPHS = {
    "quad_tree": [],
    "multi_split": [("levels", Natural, 1)],
    "quad_graph": [],
    "poon_domingos": [("step", Count, 1)],
}
_OTHER_GRAPHS = {
    "chain": [],
    "balanced_tree": [],
    "random_tree": [("seed", Seed, 0)],
    "chow_liu": [("categorical", tuple[Natural, ...], ()), ("seed", Seed, 0)],
    "file": [("path", str)],
}
Graph = _one_of(_OTHER_GRAPHS | IMAGE_GRAPHS)
TiedChain = _one_of({"sequence": []})
_BASES = {name: _keys_of(kind) for name, kind in bases.BUILT_IN.items() if kind is not bases.Warped}
Basis = _one_of(_BASES | {"from_data": [("size", Count, 32)]})
SumKind = _one_of({name: _keys_of(kind) for name, kind in layers.BUILT_IN.items()})


class Generated(Section, frozen=True):
    features: Count = 32


class Model(Section, frozen=True):
    graph: Graph | TiedChain | Annotated[list[Graph], Meta(min_length=1)] | None = None
    basis: Basis | list[Basis] = convert({"kind": "categorical"}, Basis)
    width: Width = 16
    input_width: Width | None = None
    product: Literal[*PRODUCTS] = "kronecker"
    sums: SumKind | None = None
    generated: Generated | None = None
    unitary: bool = True
    witnesses: Literal["all", "one"] = "all"
    dtype: Literal["complex64", "complex128", "float32", "float64"] = "complex64"
    memory_limit: Positive | None = None

    def __post_init__(self) -> None:
        is_single = isinstance(self.width, int) and not isinstance(self.basis, list)
        is_plain = self.unitary and self.product == "kronecker" and self.input_width is None
        is_plain &= self.sums is None and self.generated is None
        if self.generated is not None and isinstance(self.graph, list):
            raise ValueError("`generated` takes one graph, not a mixture")
        if isinstance(self.graph, TiedChain) and not (is_single and is_plain):
            raise ValueError(
                "A sequence model takes one `basis`, one `width` and a `dtype`, no more"
            )


class Start(Section, frozen=True):
    path: str
    compress: Count | None = None
    grow: Count | None = None
    grow_inputs: Count | None = None

    def __post_init__(self) -> None:
        if self.grow is None and self.grow_inputs is not None:
            raise ValueError("`grow_inputs` needs `grow` too")


class Fit(Section, frozen=True):
    epochs: Natural | None = None
    batch_size: Count | None = None
    optimizer: Optimizer | None = None
    learning_rate: Positive | None = None
    clip: Annotated[float, Meta(ge=1)] | Literal["default"] | None = "default"
    patience: Count | Literal["default"] | None = "default"
    initialize: bool | Literal["auto"] = "auto"
    progress: bool = True


class Distributed(Section, frozen=True):
    coordinator: str | None = None
    processes: Count | None = None
    process: Natural | None = None


class Mesh(Section, frozen=True):
    rows: Count = 1
    folds: Count = 1
    distributed: Distributed | None = None


class Config(Section, frozen=True):
    """An experiment. It trains the new `model`, or the saved one that `start` names.

    Attributes:
        data: The rows.
        model: A new model. None gives the defaults, unless there is a `start`.
        start: A saved model, in place of `model`.
        fit: Options of `sq.fit`.
        mesh: The devices. None is the default device.
        seed: Decides the weights and the order of the rows.
        test: Whether to score the test rows at the end.
        output: The folder to write.

    Example:
        >>> run(Config(Data(name="digits"), output="runs/digits"))
    """

    data: Data
    model: Model | None = None
    start: Start | None = None
    fit: Fit = field(default_factory=Fit)
    mesh: Mesh | None = None
    seed: Seed = 0
    test: bool = True
    output: str | None = None

    def __post_init__(self) -> None:
        if self.model is not None and self.start is not None:
            raise ValueError("`start` takes its model from a file. Remove `model`, or `start`")
