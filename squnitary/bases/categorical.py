"""The one-hot basis."""

from dataclasses import dataclass

from squnitary.bases.base import Array, Discrete, as_floats, require_count


@dataclass(frozen=True)
class Categorical(Discrete):
    """One function for each of the values 0, 1, …, states − 1, which is 1 there and 0 elsewhere.

    Args:
        states: The number of values, and so the basis's `size`.

    Raises:
        ValueError: `states` is not a positive integer.

    Example:
        >>> sq.Categorical(3).functions(np.array([2, 0]))
        array([[0., 0., 1.],
               [1., 0., 0.]])
    """

    states: int

    def __post_init__(self) -> None:
        require_count(self, "states")
        object.__setattr__(self, "size", self.states)

    def functions(self, x: Array) -> Array:
        x = as_floats(x)
        return (x[..., None] == x.__array_namespace__().arange(self.states)).astype(x.dtype)
