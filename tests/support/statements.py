"""Running a few statements on arrays, whose types are the arguments'."""

import tensmith
from tensmith_dialect.types import TensorType, element_of


def module_of(body, result, arrays):
    """`body` is statements, apart by `;`, on %a, %b, ... The last, a bare op, is returned."""
    types = [TensorType(x.shape, element_of(x.dtype)) for x in (*arrays, result)]
    arguments = ", ".join(
        f"%{name}: {type}" for name, type in zip("abcd", types[:-1], strict=False)
    )
    *statements, last = body.split(";")
    lines = "\n".join([*statements, f"%result = {last}", "return %result"])
    return tensmith.parse(f"func.func @main({arguments}) -> {types[-1]} {{\n{lines}\n}}")


def runner(engine, **options):
    def run(body, like, *arrays):
        module, inputs = module_of(body, like, arrays), dict(zip("abcd", arrays, strict=False))
        if engine == "interpreter":
            return tensmith.interpret(module, inputs)
        return tensmith.compile(module, device=engine, **options).run(inputs)

    return run


def reduce(kind):
    return f'graph.reduce %a {{kind = "{kind}", axes = [-1], keepdims = false}}'
