"""What `sq.check` returns."""

from dataclasses import dataclass

CONDITIONS = {
    "smoothness": "a sum's inputs have one scope",
    "decomposability": "a product's inputs have disjoint scopes",
    "structured decomposability": "products over one scope split it alike",
    "U1": "each variable's input functions are orthonormal",
    "U2": "each sum has a witness",
    "U3": "each sum's weight has orthonormal rows",
    "U4": "every variable of a sum is a witness",
}
# What each kind of weights needs.
UNITARY = ("smoothness", "decomposability", "U1", "U2", "U3")
FREE = ("smoothness", "decomposability", "structured decomposability")
MAX_FAILURES = 10  # of one condition in one circuit


@dataclass(frozen=True)
class Failure:
    """A counter-example to one condition.

    Attributes:
        condition: Its name, as the report prints it.
        layer: The position of the layer that breaks it.
        variable: A variable involved.
        message: The place, the cause and the remedy.
        component: Which circuit of a mixture has it, or None.
    """

    condition: str
    layer: int
    variable: int
    message: str
    component: int | None = None

    def __str__(self) -> str:
        if self.component is None:
            return self.message
        return f"Component {self.component}: {self.message}"


@dataclass(frozen=True, repr=False)
class Report:
    """Which conditions hold. For a circuit, U1 and U3 say whether the widths allow them.

    Attributes:
        failures: The first ten counter-examples to each condition that does not hold.
        u1_error: The largest entry of |EE† − I| over a model's variables. None for a circuit.
        u3_error: The largest entry of |WW† − I| over a model's sums. None for a circuit.
    """

    failures: tuple[Failure, ...]
    u1_error: float | None = None
    u3_error: float | None = None

    def failed(self, *conditions: str) -> tuple[Failure, ...]:
        """The counter-examples to some conditions, named as the report prints them.

        Raises:
            ValueError: A name is unknown.
        """
        unknown = set(conditions).difference(CONDITIONS)
        if unknown:
            raise ValueError(f"Unknown condition {min(unknown)!r}. Choose from {[*CONDITIONS]}.")
        return tuple(failure for failure in self.failures if failure.condition in conditions)

    @property
    def smooth(self) -> bool:
        """Whether the inputs of each sum have one scope."""
        return not self.failed("smoothness")

    @property
    def decomposable(self) -> bool:
        """Whether the inputs of each product have disjoint scopes."""
        return not self.failed("decomposability")

    @property
    def structured(self) -> bool:
        """Whether the circuit is decomposable, and products over one scope split it alike."""
        return not self.failed("structured decomposability")

    @property
    def u1(self) -> bool:
        """Whether each variable's input functions are orthonormal."""
        return not self.failed("U1")

    @property
    def u2(self) -> bool:
        """Whether each sum has a witness."""
        return not self.failed("U2")

    @property
    def u3(self) -> bool:
        """Whether each sum's weight has orthonormal rows."""
        return not self.failed("U3")

    @property
    def u4(self) -> bool:
        """Whether every variable of each sum is a witness."""
        return not self.failed("U4")

    @property
    def unitary(self) -> bool:
        """Smooth, decomposable and U1-U3, which together give Z = 1."""
        return not self.failed(*UNITARY)

    def __repr__(self) -> str:
        errors = {"U1": self.u1_error, "U3": self.u3_error}
        lines = []
        for condition, meaning in CONDITIONS.items():
            failures = self.failed(condition)
            error = errors.get(condition)
            measured = "" if error is None else f" (largest error {error:.1e})"
            lines.append(f"{'FAILS' if failures else 'holds'}  {condition}: {meaning}{measured}")
            lines += [f"       {failure}" for failure in failures[:3]]
            if len(failures) > 3:
                lines.append("       … and more, in .failures")
        return "\n".join(lines)


class CircuitError(ValueError):
    """A circuit lacks a property that it needs. `report` holds the counter-examples."""

    def __init__(self, summary: str, report: Report) -> None:
        super().__init__(summary, report)  # both, so that the error can be copied
        self.report = report

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.report}"
