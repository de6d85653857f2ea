"""The plan of each query: which nodes it sweeps, in which arithmetic, for how many rows at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from squnitary._compiler.lower import costs
from squnitary._compiler.lower.folds import Folded, fold
from squnitary._compiler.lower.nodes import ONE
from squnitary._compiler.lower.schedule import (
    CPU,
    Sweep,
    Target,
    every_node,
    operands_outside,
    row_size,
    schedule,
)
from squnitary._compiler.lower.tape import Tape, record
from squnitary.circuit.ir import Circuit, Input

Query = Literal["log_prob", "log_norm", "log_marginal", "posterior", "sample", "complete"]
QUERIES = get_args(Query)
Status = Literal["pruned", "pure", "mixed"]

_EFFICIENT_ROWS = {"vectors": 256, "densities": 32}  # smaller blocks waste the matrix products
MAX_BLOCK_SIZE = 1 << 27  # numbers in the slots of one block: 1 GiB in complex64


class Machine(NamedTuple):
    """The device and number type that a plan is made for."""

    target: Target = CPU
    itemsize: int = 8
    complex: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A query, lowered. Printing it shows its loops with their shapes, FLOPs and bytes."""

    query: Query
    folded: Folded
    machine: Machine
    batch: int
    rows: int  # in one block; the batch runs block by block
    vectors: Sweep | None = None
    densities: Sweep | None = None
    tape: Tape | None = None
    observed: tuple[bool, ...] | None = None

    @property
    def sweeps(self) -> list[Sweep]:
        return [sweep for sweep in (self.vectors, self.densities) if sweep is not None]

    @property
    def status(self) -> tuple[Status, ...] | None:
        """For a marginal with one mask: whether each layer is pruned, pure or mixed."""
        return None if self.observed is None else _status(self.folded.circuit, self.observed)

    @property
    def flops(self) -> int:
        """Useful real operations for the whole batch. Idle lanes and rescaling do not count."""
        from squnitary._compiler.lower.printing import lines

        return sum(line.flops for line in lines(self))

    @property
    def bytes(self) -> int:
        """The slots and registers of one block of rows."""
        size = sum(
            count * costs.value_size(width, sweep.algebra)
            for sweep in self.sweeps
            for width, count in sweep.counts.items()
        )
        registers = self.tape.registers * max(self.folded.widths) if self.tape else 0
        return (size + registers) * self.rows * self.machine.itemsize

    def __repr__(self) -> str:
        from squnitary._compiler.lower.printing import describe

        return describe(self)

    def _repr_svg_(self) -> str:
        from squnitary.draw import circuit_svg

        return circuit_svg(self.folded.circuit, self.status)


@lru_cache(maxsize=256)
def lower(
    circuit: Circuit,
    query: Query,
    batch: int,
    machine: Machine,
    observed: tuple[bool, ...] | None = None,
) -> Plan:
    """Plan a query. `observed` is a marginal's mask if all rows share it and it is known now."""
    folded = fold(circuit)
    nodes = every_node(folded)
    branching = any(len(node.terms) > 1 for node in folded.nodes)
    tape = record(folded) if query in ("sample", "complete") else None
    pure = nodes if query == "log_prob" or (tape and branching) else ()
    mixed = nodes if query not in ("log_prob", "sample") else ()
    if observed is not None:
        status = _node_status(folded, observed)
        pure, mixed = ({n for n in nodes if status[n] == kind} for kind in ("pure", "mixed"))

    size = row_size(folded, pure, "vectors")
    size += row_size(folded, [*mixed, *operands_outside(folded, mixed)], "densities")
    size += tape.registers * max(folded.widths) + tape.noises if tape else 0
    efficient = _EFFICIENT_ROWS["densities" if len(mixed) > len(pure) else "vectors"]
    rows = _block_rows(batch, max(size, 1), efficient, machine.target)

    vectors = schedule(folded, pure, "vectors", rows, machine.target) if pure else None
    known = () if observed is None else {ONE, *pure}
    densities = schedule(folded, mixed, "densities", rows, machine.target, known) if mixed else None
    return Plan(query, folded, machine, batch, rows, vectors, densities, tape, observed)


def _block_rows(batch: int, size: int, efficient: int, target: Target) -> int:
    most = min(max(target.block_size // size, efficient), target.block_size >> 13)
    most = max(1, min(most, MAX_BLOCK_SIZE // size))
    blocks = -(-batch // (1 << most.bit_length() - 1))
    return -(-batch // blocks) if blocks else 1


def _status(circuit: Circuit, observed: Sequence[bool]) -> tuple[Status, ...]:
    status: list[Status] = []
    for layer in circuit.layers:
        if isinstance(layer, Input):
            status.append("pure" if observed[layer.variable] else "pruned")
        else:
            status.append(_merge([status[i] for i in layer.inputs]))
    return tuple(status)


def _node_status(folded: Folded, observed: Sequence[bool]) -> list[Status]:
    status: list[Status] = ["pure"]
    for node in folded.nodes[1:]:
        if node.variable is not None:
            status.append("pure" if observed[node.variable] else "pruned")
        else:
            status.append(_merge([status[i] for i in node.operands if i != ONE]))
    return status


def _merge(operands: list[Status]) -> Status:
    return operands[0] if len(set(operands)) == 1 else "mixed"
