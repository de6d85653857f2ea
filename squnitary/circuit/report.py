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
UNITARY = ("smoothness", "decomposability", "U1", "U2", "U3")
MOST_FAILURES = 10  # of one condition in one circuit


@dataclass(frozen=True)
class Failure:
    """A counter-example to one condition. `component` says which circuit of a mixture has it."""

    condition: str
    layer: int
    variable: int
    message: str
    component: int | None = None

    def __str__(self) -> str:
        return ("" if self.component is None else f"Component {self.component}: ") + self.message


@dataclass(frozen=True, repr=False)
class Report:
    """Which conditions hold, with the first ten counter-examples to each that does not.

    For a circuit, U1 and U3 say whether the widths allow them. For a model they are measured too:
    `u1_error` and `u3_error` are the largest entries of |EE† − I| and |WW† − I|.
    """

    failures: tuple[Failure, ...]
    u1_error: float | None = None
    u3_error: float | None = None

    def failed(self, *conditions: str) -> tuple[Failure, ...]:
        """The counter-examples to some conditions, named as the report prints them."""
        if unknown := set(conditions).difference(CONDITIONS):
            raise ValueError(f"Unknown condition {min(unknown)!r}. Choose from {[*CONDITIONS]}.")
        return tuple(failure for failure in self.failures if failure.condition in conditions)

    @property
    def smooth(self) -> bool:
        return not self.failed("smoothness")

    @property
    def decomposable(self) -> bool:
        return not self.failed("decomposability")

    @property
    def structured(self) -> bool:
        return not self.failed("structured decomposability")

    @property
    def u1(self) -> bool:
        return not self.failed("U1")

    @property
    def u2(self) -> bool:
        return not self.failed("U2")

    @property
    def u3(self) -> bool:
        return not self.failed("U3")

    @property
    def u4(self) -> bool:
        return not self.failed("U4")

    @property
    def unitary(self) -> bool:
        """Smooth, decomposable and U1-U3, which together give Z = 1."""
        return not self.failed(*UNITARY)

    def __repr__(self) -> str:
        errors, lines = {"U1": self.u1_error, "U3": self.u3_error}, []
        for condition, meaning in CONDITIONS.items():
            failures, error = self.failed(condition), errors.get(condition)
            measured = "" if error is None else f" (largest error {error:.1e})"
            lines.append(f"{'FAILS' if failures else 'holds'}  {condition}: {meaning}{measured}")
            lines += [f"       {failure}" for failure in failures[:3]]
            if len(failures) > 3:
                lines.append("       … and more, in .failures")
        return "\n".join(lines)


class CircuitError(ValueError):
    """A circuit lacks a property that it needs. `report` holds the counter-examples."""

    def __init__(self, summary: str, report: Report) -> None:
        super().__init__(summary, report)
        self.report = report

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.report}"
