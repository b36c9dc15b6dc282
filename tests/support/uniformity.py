"""Whether all of a block's threads provably reach each barrier, by the rules of WGSL's analysis."""

from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.verifier import size_names_in


def divergent_barriers(kernel):
    """Those under a condition that derives from the thread's number or from memory."""
    varying, found = {THREAD}, []  # names and values

    def visit(block, is_divergent):
        for op in block.ops:
            varies = op.name == "loop.load" or not varying.isdisjoint(size_names_in(op))
            if op.name == "loop.barrier" and is_divergent:
                found.append(op)
            elif op.regions:
                control(op, is_divergent, varies)
            elif varies or not varying.isdisjoint(op.operands):
                varying.update([op["name"]] if op.name == "loop.let" else op.results)

    def control(op, is_divergent, varies):
        given = [region.ops[-1].operands for region in op.regions]
        if op.name == "loop.if":
            varies = op.operands[0] in varying
        elif op.name == "loop.repeat":
            varies, given = given[0][0] in varying, [op.operands, given[0][1:]]
        else:
            given.append(op.operands)
            varying.update([op["index"]] * varies)
        for at, sources in enumerate(zip(*given, strict=True)):
            if varies or not varying.isdisjoint(sources):
                varying.update([op.results[at], *op.regions[0].arguments[at : at + 1]])
        for region in op.regions:
            visit(region, is_divergent or varies)

    known = 0
    while known < len(varying):  # what a loop carries varies in its next step
        known, found[:] = len(varying), []
        visit(kernel.body, False)
    return found
