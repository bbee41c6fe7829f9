"""Reads a compiled kernel's machine code."""

import re
import subprocess
import tempfile

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([\w.]+) ?([^;]*);")


def dump(kernel, what):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, f"--dump-{what}", file.name]
        return subprocess.check_output(command, text=True)


def stack_bytes(kernel):
    """A register that does not fit is spilled to the stack."""
    return int(re.search(r"STACK:(\d+)", dump(kernel, "resource-usage"))[1])


def spills_in_a_loop(kernel):
    instructions = _each_loop_twice(INSTRUCTION.findall(dump(kernel, "sass")))
    spills = [address for address, name, _ in instructions if name.startswith(("LDL", "STL"))]
    return len(spills) > len(set(spills))


def most_multiplies_in_flight(kernel):
    return max(sum(map(len, groups)) for _, groups in _in_flight(kernel))


def operands_overwritten(kernel):
    """Instructions that write a register while one of Hopper's multiplies may still be reading it."""
    return [
        (address, name)
        for (address, name, operands), groups in _in_flight(kernel)
        if any(_written(name, operands) & read for group in groups for read in group)
    ]


def _in_flight(kernel):
    """Each instruction, with the registers that each unfinished multiply reads, in the groups awaited."""
    groups = [[]]
    for instruction in _each_loop_twice(INSTRUCTION.findall(dump(kernel, "sass"))):
        _, name, operands = instruction
        yield instruction, groups
        if name.startswith("HGMMA"):
            groups[-1].append(_registers(operands.split(", ")[1], 4))
            groups += [[]] if "gsb0" in operands else []
        elif name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(operands.split(", ")[1], 16) :]


def _each_loop_twice(instructions):
    addresses = [int(address, 16) for address, _, _ in instructions]
    for index, (_, name, operands) in enumerate(instructions):
        yield instructions[index]
        if name.startswith("BRA") and (target := int(operands.split()[-1], 16)) < addresses[index]:
            yield from instructions[addresses.index(target) : index]


def _written(name, operands):
    width = 4 if name.endswith((".128", "M88.4")) else 2 if re.search(r"\.(64|WIDE)\b", name) else 1
    return _registers(operands.split(", ")[0], width)


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+) ?", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
