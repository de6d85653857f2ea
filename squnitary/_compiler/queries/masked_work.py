"""The work that rows with given masks need, for the plans of queries with evidence."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from squnitary._compiler.emit.grams import Grams
from squnitary._compiler.emit.row_classes import can_be_one_sided, one_sided_flops
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.plans import Loop, Plan
from squnitary._compiler.lower.schedule import Stage, Sweep
from squnitary._compiler.lower.status import MIXED, PURE, STATUS_NAMES, status_of
from squnitary._compiler.queries.program import Program


@dataclass(frozen=True)
class MaskedWork:
    """`observed` is (1 or batch, variables). None counts the worst case: every sum is mixed."""

    program: Program
    sweep: Sweep
    batch: int
    observed: np.ndarray | None

    def plan(self, query: str, loops: list[Loop]) -> Plan:
        by_layer = None
        if self.observed is not None and len(self.observed) == 1:
            missing = ~self.observed.T
            statuses = status_of(self.program.circuit.scopes, missing)[:, 0]
            by_layer = tuple(STATUS_NAMES[status] for status in statuses)
        return self.program.plan(query, self.batch, self.sweep, loops, by_layer)

    def forward_loops(self) -> list[Loop]:
        loops = []
        for stage in self.sweep.stages:
            is_pure = self._status[stage.nodes] == PURE
            loops += self._loop("vectors", stage, is_pure, Vectors().flops(stage.shape))
            loops += self._matrix_loops("matrices", stage, self._status[stage.nodes] == MIXED, 1)
        return loops

    def backward_loops(self) -> list[Loop]:
        """Down to the missing variables. A step multiplies for each operand, not for the weight."""
        loops = []
        for stage in reversed(self.sweep.stages):
            loops += self._matrix_loops("backward", stage, self._status[stage.nodes] != PURE, 2)
        return loops

    @cached_property
    def _status(self) -> np.ndarray:
        if self.observed is None:
            return np.full((len(self.sweep.folded.nodes), 1), MIXED)
        return status_of(self.sweep.folded.scopes, ~self.observed.T)

    def _matrix_loops(
        self, name: str, stage: Stage, selected: np.ndarray, multiple: int
    ) -> list[Loop]:
        if not stage.shape.operand_widths:
            return []
        loops = []
        if can_be_one_sided(stage.shape):
            operands = [self.sweep.folded.nodes[node].operands for node in stage.nodes]
            one_is_pure = (self._status[operands] == PURE).any(1)
            flops = multiple * one_sided_flops(stage.shape)
            loops += self._loop(f"{name}, one pure", stage, selected & one_is_pure, flops)
            selected = selected & ~one_is_pure
        return loops + self._loop(name, stage, selected, multiple * Grams().flops(stage.shape))

    def _loop(self, name: str, stage: Stage, selected: np.ndarray, flops: int) -> list[Loop]:
        """The line for the (nodes, rows) that are `selected`, if there are any."""
        nodes = int(selected.any(1).sum())
        pairs = int(selected.sum()) * self.batch // selected.shape[1]
        steps = -(-nodes // stage.lanes)
        return [Loop(name, stage.shape, nodes, steps, stage.lanes, pairs * flops)] if nodes else []
