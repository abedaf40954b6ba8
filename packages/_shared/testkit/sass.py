"""A check of Hopper machine code for a pattern that its assembler gets wrong."""

import re


def operands_carried_into_loops(sass):
    """The matrix instructions whose left operand is in registers that their loop has not yet written.

    The ptxas of Triton 3.6 has given such registers to other values later in the loop, silently corrupting results.
    """
    lines = [line.split("\t")[-1] for line in sass.splitlines()]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    # A branch that is always taken does not close a loop: it returns from code that was set aside.
    branches = [(i, re.match(r"@\S+ BRA.* (LBB\d+)", line)) for i, line in enumerate(lines)]
    loops = [range(labels[branch[1]], i) for i, branch in branches if branch and labels[branch[1]] < i]
    found = []
    for i, line in enumerate(lines):
        product = re.search(r"GMMA\S* R\d+, R(\d+)", line)
        if product and (starts := [loop.start for loop in loops if i in loop]):
            written = re.findall(r"(?m)^(?:@\S+ )?[A-Z]\S* (?:P\w, )?R(\d+)", "\n".join(lines[max(starts) : i]))
            if not any(0 <= int(register) - int(product[1]) < 4 for register in written):
                found.append(line)
    return found
