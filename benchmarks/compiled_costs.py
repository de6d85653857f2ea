"""Count what a program that XLA has compiled for a GPU will do, from the text of its HLO.

A *launch* is one kernel or library call. A *wait* is a point where the host must read a result
before it can go on: a conditional, or the test of a loop whose length is not known. Bytes are those
that the launches read from and write to the device's memory, as if it had no cache.

A conditional counts as its branch with the fewest launches, and a loop of unknown length as having
no trip. So the counts are those of a run in which nothing rare happens.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # of operations that work in place

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)"
    r"\((?P<operands>.*?)\)(?P<attributes>, .*)?$"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+))\[(?P<shape>[\d,]*)\]")


class Instruction(NamedTuple):
    opcode: str
    sizes: list[int]  # in bytes, of each array of the result
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def called(self, attribute: str) -> str:
        """The name of the computation in an attribute such as `body`."""
        return re.findall(rf"\b{attribute}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]


def count(text: str) -> Counter[str]:
    """The "launches", "waits", "bytes" moved and bytes "exchanged" of a compiled module's text."""
    return _costs(_computations(text), "ENTRY")


def _computations(text: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if header := _COMPUTATION.match(line):
            current = computations["ENTRY" if header["entry"] else header["name"]] = {}
        elif found := _INSTRUCTION.match(line):
            sizes = [
                math.prod(map(int, re.findall(r"\d+", array["shape"])))
                * int(array["bits"] or 8)
                // 8
                for array in _ARRAY.finditer(found["type"])
            ]
            operands = re.findall(r"%([\w.-]+)", found["operands"])
            attributes = found["attributes"] or ""
            current[found["name"]] = Instruction(found["opcode"], sizes, operands, attributes)
    return computations


def _costs(computations: dict[str, Computation], name: str) -> Counter[str]:
    costs: Counter[str] = Counter()
    body = computations[name]
    for instruction in body.values():
        opcode, sizes, operands, attributes = instruction
        if opcode in (*_NO_WORK, "opt-barrier") or opcode.endswith("-done"):
            continue
        if opcode == "call":
            costs += _costs(computations, instruction.called("to_apply"))
        elif opcode == "conditional":
            branches = re.findall(r"%([\w.-]+)", attributes.partition("metadata")[0])
            by_branch = [_costs(computations, branch) for branch in branches]
            costs += min(by_branch, key=lambda branch: branch["launches"]) + Counter(waits=1)
        elif opcode == "while":
            trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            if trips:
                of_trip = _costs(computations, instruction.called("body"))
                costs += Counter({key: int(trips[0]) * value for key, value in of_trip.items()})
            else:
                costs += Counter(waits=1)
        elif opcode == "fusion":
            fused = computations[instruction.called("calls")]
            costs += Counter(launches=1, bytes=_fusion_bytes(fused, instruction.size))
        else:
            read = sum(body[operand].size for operand in operands)
            written = sizes[0] if "__cublas" in attributes else sum(sizes)  # the rest is workspace
            costs += Counter(launches=1, bytes=read + written)
            inner = [instruction]
            if opcode == "async-start":
                inner = list(computations[instruction.called("calls")].values())
            if any(part.opcode.startswith(_COLLECTIVES) for part in inner):
                costs += Counter(exchanged=read)
    return costs


def _fusion_bytes(fused: Computation, written: int) -> int:
    """A slice or a gather reads what it gives, and an update in place writes what it changes."""

    def uses(name: str) -> Iterator[tuple[Instruction, bool]]:
        """Each reader of an array, and whether the array is that reader's first operand."""
        for reader_name, reader in fused.items():
            if name in reader.operands and reader.opcode == "bitcast":
                yield from uses(reader_name)
            elif name in reader.operands:
                yield reader, reader.operands[0] == name

    total = written
    for name, parameter in fused.items():
        read = 0
        for reader, is_first in uses(name) if parameter.opcode == "parameter" else ():
            if is_first and reader.opcode in _UPDATE_OPERAND:
                total -= (
                    parameter.size - fused[reader.operands[_UPDATE_OPERAND[reader.opcode]]].size
                )
            else:
                read += (
                    reader.size if is_first and reader.opcode in _PARTIAL_READS else parameter.size
                )
        total += min(read, parameter.size)
    return max(total, 0)
