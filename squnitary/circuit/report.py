"""What `sq.check` returns, and the error that carries it."""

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
# The uses of the conditions that a valid unitary circuit may lack.
_OPTIONAL = {"structured decomposability": "free weights and squaring", "U4": "some marginals"}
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
        prefix = "" if self.component is None else f"Component {self.component}: "
        return prefix + self.message


def _holds(*conditions: str, meaning: str = "") -> property:
    """The property of a report that tells whether none of these conditions fails."""
    doc = meaning or f"Whether {CONDITIONS[conditions[0]]}."
    return property(lambda report: not report.failed(*conditions), doc=doc)


@dataclass(frozen=True, repr=False)
class Report:
    """Which conditions hold. For a circuit, U1 and U3 say whether the widths allow them.

    Attributes:
        failures: The first ten counter-examples to each condition that does not hold.
        u1_error: The largest entry of |EE† − I| over a model's variables. None for a circuit.
        u3_error: The largest entry of |WW† − I| over a model's sums. None for a circuit.

    Example:
        >>> graph = sq.regions.multi_split(2, 2)
        >>> report = sq.check(sq.circuit.build(graph, sq.Categorical(4), width=2))
        >>> report.unitary, report.structured
        (True, False)
        >>> report.failed("structured decomposability")[0].layer
        17
    """

    failures: tuple[Failure, ...]
    u1_error: float | None = None
    u3_error: float | None = None

    smooth = _holds("smoothness")
    decomposable = _holds("decomposability")
    structured = _holds("structured decomposability")
    u1 = _holds("U1")
    u2 = _holds("U2")
    u3 = _holds("U3")
    u4 = _holds("U4")
    unitary = _holds(*UNITARY, meaning="Smooth, decomposable and U1-U3, which together give Z = 1.")

    def failed(self, *conditions: str) -> tuple[Failure, ...]:
        """The counter-examples to some conditions, named as the report prints them.

        Raises:
            ValueError: A name is unknown.
        """
        if unknown := set(conditions).difference(CONDITIONS):
            raise ValueError(f"Unknown condition {min(unknown)!r}. Choose from {[*CONDITIONS]}.")
        return tuple(failure for failure in self.failures if failure.condition in conditions)

    def __repr__(self) -> str:
        errors = {"U1": self.u1_error, "U3": self.u3_error}
        lines = []
        for condition, meaning in CONDITIONS.items():
            failures = self.failed(condition)
            error = errors.get(condition)
            verdict = "FAILS" if failures else "holds"
            note = "" if error is None else f" (largest error {error:.1e})"
            if failures and self.unitary:
                verdict = "lacks"
                note = f" (needed only for {_OPTIONAL[condition]})"
            lines.append(f"{verdict}  {condition}: {meaning}{note}")
            lines += [f"       {failure}" for failure in failures[:3]]
            if len(failures) > 3:
                lines.append("       … and more, in .failures")
        return "\n".join(lines)


class CircuitError(ValueError):
    """A circuit lacks a property that it needs.

    Args:
        summary: What needs which property.
        report: The report of `sq.check`, with the counter-examples. It is also an attribute.
    """

    def __init__(self, summary: str, report: Report) -> None:
        super().__init__(summary, report)  # both, so that the error can be copied
        self.report = report

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.report}"
