"""A plan as a table: one line for each loop, with what it costs."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from squnitary._compiler.lower import costs
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.lower.tape import Tape

if TYPE_CHECKING:
    from squnitary._compiler.lower.plans import Plan


class Line(NamedTuple):
    sweep: str
    shape: str
    folds: int
    loop: str
    flops: int
    bytes: int  # of the weights that it reads


def lines(plan: "Plan") -> list[Line]:
    found = []
    if plan.vectors and not plan.tape:
        found += _sweep_lines(plan, plan.vectors, "vectors", 1)
    if plan.densities:
        found += _sweep_lines(plan, plan.densities, "densities", 1)
        if plan.query == "posterior":  # a gradient for each operand, none for the weights
            found += reversed(_sweep_lines(plan, plan.densities, "backward", 4 / 3))
    if plan.tape:
        found += _tape_lines(plan, plan.tape)
    return found


def describe(plan: "Plan") -> str:
    blocks = f" in blocks of {plan.rows}" if plan.rows < plan.batch else ""
    text = [f"{plan.query} of {plan.batch:,} rows{blocks}, for {plan.machine.target.name}"]
    if plan.status is not None:
        count = Counter(plan.status)
        text.append(
            "layers: " + ", ".join(f"{count[s]:,} {s}" for s in ("pruned", "pure", "mixed"))
        )
    table = [("pass", "shape", "folds", "steps × lanes", "FLOPs", "weights")]
    for sweep, shape, folds, loop, flops, size in lines(plan):
        table.append((sweep, shape, f"{folds:,}", loop, _si(flops, ""), _si(size, "B")))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(row, "<<>>>>", widths, strict=True)
        text.append("  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))
    text.append(f"total: {_si(plan.flops, 'FLOP')}, and {_si(plan.bytes, 'B')} of working memory")
    return "\n".join(text)


def _sweep_lines(plan: "Plan", sweep: Sweep, name: str, multiple: float) -> list[Line]:
    found = []
    for stage in sweep.stages:
        shape, size = stage.shape, stage.size
        flops = multiple * size * costs.flops(shape, sweep.algebra, stage.purity)
        note = " (one pure)" if any(map(any, stage.purity)) else ""
        loop = f"{len(stage.steps):,} × {len(stage.steps[0]):,}"
        weights = size * shape.width * shape.columns * plan.machine.itemsize
        found.append(Line(name, f"{shape}{note}", size, loop, _for_batch(plan, flops), weights))
    return found


def _tape_lines(plan: "Plan", tape: Tape) -> list[Line]:
    folded, found = plan.folded, []
    count = Counter((i.operation, folded.places[i.node][0]) for i in tape.instructions)
    for (operation, fold), size in count.items():
        shape = folded.folds[fold].shape
        points = len(shape.basis.quadrature()[0]) if isinstance(shape, InputShape) else 0
        flops = _for_batch(plan, 8 * size * shape.width * (points or shape.columns))
        if operation == "redraw" and plan.vectors:  # two sweeps up and one down
            flops = size * sum(line.flops for line in _sweep_lines(plan, plan.vectors, "", 3))
        weights = size * shape.width * shape.columns * plan.machine.itemsize
        found.append(Line(f"tape: {operation}", str(shape), size, f"{size:,} × 1", flops, weights))
    return found


def _for_batch(plan: "Plan", complex_flops: float) -> int:
    return round(plan.batch * complex_flops / (1 if plan.machine.complex else 4))


def _si(value: float, unit: str) -> str:
    power = min((len(str(int(value))) - 1) // 3, 5)
    return f"{value / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}".strip()
