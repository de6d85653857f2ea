"""What lowering knows of a device, and of an arithmetic."""

from typing import ClassVar, Literal, NamedTuple, Protocol

from squnitary._compiler.lower.nodes import Shape


class Target(NamedTuple):
    """A kind of device. Sizes count numbers, real or complex, not bytes."""

    name: Literal["cpu", "accelerator"]
    step_size: int  # the scratch of one step: on a CPU, what stays in cache
    step_flops: int  # the fixed cost of a step
    block_size: int  # the slots of one block of rows

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def least_lanes(self) -> int:
        """With one lane, XLA's CPU backend uses slices, and copies a table at every step."""
        return 2 if self.is_cpu else 1


CPU = Target("cpu", step_size=1 << 18, step_flops=1 << 22, block_size=1 << 23)
ACCELERATOR = Target("accelerator", step_size=1 << 26, step_flops=1 << 30, block_size=1 << 27)


class Costs(Protocol):
    """What one node costs for one row. Each arithmetic of `emit` provides this."""

    # Whether values are so large that a subtree should be finished before the next begins.
    depth_first: ClassVar[bool]

    def slot_size(self, shape: Shape) -> int:
        """Numbers in the node's value."""
        ...

    def flops(self, shape: Shape) -> int:
        """Real operations. A complex multiply-add counts as 8."""
        ...

    def scratch(self, shape: Shape) -> int:
        """Numbers in the largest intermediate array."""
        ...
