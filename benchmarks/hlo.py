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
    flops: int = 0  # of a convolution


def kernels_of_a_step(program: str) -> list[Kernel]:
    """Of one turn of the program's outermost loop, or of all of it if it has none."""
    (body,) = re.findall(r"\bbody=(%[\w.-]+)", _computation(program, "ENTRY")) or ["ENTRY"]
    lines = _computation(program, body).splitlines()
    shapes, kernels = {}, []
    for found in filter(None, map(_INSTRUCTION.match, lines)):
        name, shape, operation, operands, attributes = found.groups()
        shapes[name] = shape
        if operation not in _NO_KERNEL:
            library = re.search(r'custom_call_target="(.+?)"', attributes)
            operation = library[1] if library else operation
            inputs = [shapes[operand] for operand in re.findall(r"%[\w.-]+", operands)]
            flops = _flops(operation, *inputs[:2], shape) if "cudnn$conv" in operation else 0
            kernels.append(Kernel(operation, sum(map(_bytes, [*inputs, shape])), flops))
    return kernels


def _flops(operation: str, *shapes: str) -> int:
    """Each weight meets each output pixel once. The outputs are the smaller of the NHWC maps."""
    arrays = [_sides(_ARRAY.findall(shape)[0][1]) for shape in shapes]
    kernel = arrays.pop(2 if operation.endswith("Filter") else 1)
    return 2 * math.prod(kernel) * min(math.prod(maps[:-1]) for maps in arrays)


def _computation(program: str, name: str) -> str:
    return program.partition(f"\n{name} ")[2].partition("\n}")[0]


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) // 8 * math.prod(_sides(sides)) for bits, sides in arrays)


def _sides(text: str) -> list[int]:
    return [int(side) for side in text.split(",") if side]
