"""Checks of Hopper machine code for faults that neither the source nor the interpreter shows."""

import re
import subprocess
import tempfile


def disassemble(cubin):
    """Labels and instructions. Triton's own listing stops after 4,096 instructions."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.run(
            [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name], text=True, check=True, capture_output=True
        ).stdout
    return ["".join(parts) for parts in re.findall(r"(?m)^(?:(\.L_x_\d+:)|\s+/\*[0-9a-f]+\*/\s+(.*?) ?;)", listing)]


def operands_carried_into_loops(lines):
    """The matrix instructions whose left operand is in registers that their loop has not yet written.

    The ptxas of Triton 3.6 has given such registers to other values later in the loop.
    """
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    # A branch that is always taken does not close a loop: it returns from code that was set aside.
    branches = [(i, re.match(r"@\S+ BRA.*(\.L_x_\d+)", line)) for i, line in enumerate(lines)]
    loops = [range(labels[branch[1]], i) for i, branch in branches if branch and labels[branch[1]] < i]
    found = []
    for i, line in enumerate(lines):
        product = re.search(r"GMMA\S* R\d+, R(\d+)", line)
        if product and (starts := [loop.start for loop in loops if i in loop]):
            written = re.findall(r"(?m)^(?:@\S+ )?[A-Z]\S* (?:P\w, )?R(\d+)", "\n".join(lines[max(starts) : i]))
            if not any(0 <= int(register) - int(product[1]) < 4 for register in written):
                found.append(line)
    return found


def reads_of_unset_registers(lines):
    """The instructions that read a uniform register before any has written it. See `swizzled_alike` for the cause."""
    written, found = set(), []
    for line in lines:
        target = re.match(r"(?:@\S+ )?(\S+) (?:U?P\w, )?UR(\d+)", line)
        read = {int(number) for number in re.findall(r"(?<!gdesc\[)\bUR(\d+)", line[target.end() if target else 0 :])}
        # A descriptor names four registers, of which the right operand has the last two.
        read |= {int(number) + half for number in re.findall(r"gdesc\[UR(\d+)", line) for half in (2, 3)}
        if read - written:
            found.append(line)
        if target:
            width = 2 if re.search(r"\.64|WIDE", target[1]) else 1
            written.update(range(int(target[2]), int(target[2]) + width))
    return found


def sums_that_differ_by_thread(lines):
    """The instructions that add a thread's own unrounded product to the rounded one of another thread."""
    factors, found = {}, []  # of the product that each register holds, and whether it came from another thread
    for line in lines:
        if not (parts := re.match(r"(?:@\S+ )?(\S+) (?:PT, )?(R\d+), (.*)", line)):
            continue
        operation, target, sources = parts[1], parts[2], re.findall(r"\bU?R(?:\d+|Z)", parts[3])
        if operation == "FFMA" and factors.get(sources[-1]) == (set(sources[:-1]), "theirs"):
            found.append(line)
        if operation == "FMUL":
            factors[target] = set(sources), "own"
        elif operation == "SHFL.BFLY" and sources[0] in factors:
            factors[target] = factors[sources[0]][0], "theirs"
        else:
            factors.pop(target, None)
    return found
