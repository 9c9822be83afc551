"""Counts the kernels of a program that XLA has compiled for a GPU, and the bytes that they move."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|(?:bf|f|s|u)(\d+))\[([\d,]*)\]")
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all")


class Kernel(NamedTuple):
    operation: str  # such as "fusion", "copy", "while", or the name of a library's function
    bytes: int  # Its inputs and outputs, each in full. No cache is taken into account.


def kernels_of_a_step(program: str) -> list[Kernel]:
    """Of one turn of the program's outermost loop."""
    (body,) = re.findall(r"\bbody=(%[\w.-]+)", _computation(program, "ENTRY"))
    lines = _computation(program, body).splitlines()
    sizes, kernels = {}, []
    for found in filter(None, map(_INSTRUCTION.match, lines)):
        name, shape, operation, operands, attributes = found.groups()
        sizes[name] = _bytes(shape)
        if operation not in _NO_KERNEL:
            library = re.search(r'custom_call_target="(.+?)"', attributes)
            read = sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
            kernels.append(Kernel(library[1] if library else operation, read + sizes[name]))
    return kernels


def _computation(program: str, name: str) -> str:
    return program.partition(f"\n{name} ")[2].partition("\n}")[0]


def _bytes(shape: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides)))
        for bits, sides in _ARRAY.findall(shape)
    )
