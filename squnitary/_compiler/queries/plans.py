"""The plan of each query: its passes, and the work that rows with given masks need."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from squnitary._compiler import backend
from squnitary._compiler.lower import tape
from squnitary._compiler.lower.folds import Folded, fold
from squnitary._compiler.lower.nodes import ONE, InputShape, SumShape
from squnitary._compiler.lower.plans import Loop, Plan
from squnitary._compiler.lower.schedule import Stage
from squnitary._compiler.lower.status import MIXED, PURE, STATUS_NAMES, status_of
from squnitary._compiler.portable.matrices import Marginals, Matrices
from squnitary._compiler.portable.operations import Run
from squnitary._compiler.portable.vectors import Vectors
from squnitary._compiler.program import Program

QUERIES = ("log_prob", "log_norm", "leave_one_out", "sample")
MASKED_QUERIES = ("log_marginal", "posterior", "complete")

_NATIVE_BLOCK_ROWS = 256  # at most: the kernels also divide a batch among the cores

# A pass over one stage: its name, the (nodes, rows or 1) that need it, and the FLOPs of each.
Pass = tuple[str, Stage, np.ndarray, int]


def plan(program: Program, query: str, batch: int, observed: np.ndarray | None = None) -> Plan:
    """`observed` is (1 or batch, variables). None counts the worst case: every sum is mixed."""
    back_end = backend.default_for(program.circuit)
    run = Run(back_end, program, Marginals if query in MASKED_QUERIES else Vectors)
    if query == "log_norm":
        run = run._replace(kind=Matrices)
        batch = 1
    if back_end.name == "native":  # which takes the nodes one by one, and pads none
        folded = fold(program.circuit)
        by_fold = (np.array([members.nodes]) for members in folded.folds)
        stages = [Stage(number, nodes, nodes == ONE) for number, nodes in enumerate(by_fold)]
        rows = min(batch, _NATIVE_BLOCK_ROWS)
    else:
        folded = program.folded
        stages = list(run.schedule().stages)
        rows = run.block_rows(batch, False, passes=3)
    status = np.full((len(folded.nodes), 1), MIXED if query in MASKED_QUERIES else PURE)
    if observed is not None:
        status = status_of(folded.scopes, ~observed.T)
    loops = []
    for title, stage, selected, flops in _passes(query, folded, stages, status):
        if pairs := int(selected.sum()) * batch // selected.shape[1]:
            shape = folded.folds[stage.fold].shape
            nodes = int(selected.any(1).sum())
            steps, lanes = stage.nodes.shape
            loops.append(Loop(title, shape, nodes, steps, lanes, pairs * flops))
    if query in ("sample", "complete"):
        loops += _walk_loops(folded, batch)
    by_layer = None
    if observed is not None and len(observed) == 1:
        statuses = status_of(program.circuit.scopes, ~observed.T)[:, 0]
        by_layer = tuple(STATUS_NAMES[status] for status in statuses)
    size = run.kind.row_size(folded)
    dtype = np.dtype(program.dtype)
    return Plan(query, batch, back_end.name, rows, tuple(loops), size, dtype, by_layer)


def _passes(query: str, folded: Folded, stages: list[Stage], status: np.ndarray) -> Iterator[Pass]:
    def matrices(title: str, stage: Stage, selected: np.ndarray, multiple: int) -> Iterator[Pass]:
        shape = folded.folds[stage.fold].shape
        if not isinstance(shape, SumShape):
            return
        if shape.gains_from_a_vector:
            operands = [folded.nodes[node].operands for node in stage.nodes[~stage.is_idle]]
            is_one_sided = selected & (status[operands] == PURE).any(1)
            yield f"{title}, one pure", stage, is_one_sided, multiple * shape.one_sided_flops
            selected = selected & ~is_one_sided
        yield title, stage, selected, multiple * shape.matrix_flops

    described = [(s, folded.folds[s.fold].shape, status[s.nodes[~s.is_idle]]) for s in stages]
    for stage, shape, of_nodes in described:
        if query == "log_norm":
            yield "grams", stage, of_nodes == PURE, shape.matrix_flops
        elif query != "sample":
            yield "vectors", stage, of_nodes == PURE, shape.vector_flops
            yield from matrices("matrices", stage, of_nodes == MIXED, 1)
    for stage, shape, of_nodes in reversed(described):
        if query == "leave_one_out":
            yield "backward", stage, of_nodes == PURE, shape.vector_flops
        elif query == "posterior":  # down to the missing variables, with a product for each operand
            yield from matrices("backward", stage, of_nodes != PURE, 2)


def _walk_loops(folded: Folded, batch: int) -> Iterator[Loop]:
    walked = ((kind, at.node) for kind, at in tape.walk(folded) if at.node != ONE)
    visits = Counter((kind, folded.places[node][0]) for kind, node in walked)
    for (operation, number), count in visits.items():
        shape = folded.folds[number].shape
        flops = shape.vector_flops
        if operation == tape.REDRAW:  # two sweeps up and one down
            flops = 3 * sum(node.shape.vector_flops for node in folded.nodes)
        elif isinstance(shape, InputShape):
            flops = 8 * shape.width * len(shape.basis.quadrature()[0])
        yield Loop(f"walk: {tape.NAMES[operation]}", shape, count, count, 1, count * batch * flops)
