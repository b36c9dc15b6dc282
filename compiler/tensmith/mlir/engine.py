"""Compiles and runs a function with MLIR's own passes and execution engine.

It is a script for whichever Python has mlir-python-bindings, and so imports nothing of Tensmith.
Its one argument is a folder with `main.mlir`, `call.json` and each argument's bytes. It leaves each
result's bytes there.
"""

import ctypes
import json
import math
import sys
from pathlib import Path
from typing import Any

_PASSES = """builtin.module(
  func.func(llvm-request-c-wrappers),
  one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops
                     function-boundary-type-conversion=identity-layout-map
                     unknown-type-conversion=identity-layout-map},
  buffer-deallocation-pipeline, convert-bufferization-to-memref, convert-linalg-to-loops,
  convert-complex-to-standard, convert-math-to-llvm{approximate-log1p=false}, convert-math-to-libm,
  arith-expand{include-bf16}, convert-scf-to-cf, expand-strided-metadata, lower-affine,
  convert-to-llvm, reconcile-unrealized-casts
)"""


def _descriptor(rank: int) -> Any:
    """A memref, as C sees it."""
    pointers = [("allocated", ctypes.c_void_p), ("aligned", ctypes.c_void_p)]
    layout = [("sizes", ctypes.c_int64 * rank), ("strides", ctypes.c_int64 * rank)]
    fields = [*pointers, ("offset", ctypes.c_int64), *layout]
    return type("Memref", (ctypes.Structure,), {"_fields_": fields})


def _argument(data: Any, shape: list[int]) -> Any:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    address = ctypes.addressof(data)
    return _descriptor(len(shape))(address, address, 0, tuple(shape), tuple(strides))


def main(folder: Path) -> None:
    from mlir.execution_engine import ExecutionEngine
    from mlir.ir import Context, Module
    from mlir.passmanager import PassManager

    call = json.loads((folder / "call.json").read_text())
    with Context():
        module = Module.parse((folder / "main.mlir").read_text(encoding="utf-8"))
        PassManager.parse(" ".join(_PASSES.split())).run(module.operation)
        engine = ExecutionEngine(module, opt_level=1)
    files = (folder / f"argument{at}" for at in range(len(call["arguments"])))
    data = [ctypes.create_string_buffer(file.read_bytes()) for file in files]
    arguments = list(map(_argument, data, call["arguments"]))
    fields = [(f"result{at}", _descriptor(rank)) for at, (rank, _) in enumerate(call["results"])]
    results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
    passed = [results] * bool(fields) + arguments
    engine.invoke("main", *(ctypes.pointer(ctypes.pointer(each)) for each in passed))
    shapes = []
    for (name, _), (_, element_bytes) in zip(fields, call["results"], strict=True):
        memref = getattr(results, name)
        shapes.append(list(memref.sizes))
        length = math.prod(shapes[-1]) * element_bytes
        (folder / name).write_bytes(ctypes.string_at(memref.aligned, length) if length else b"")
    (folder / "shapes.json").write_text(json.dumps(shapes))


if __name__ == "__main__":
    sys.path.pop(0)  # this folder, so that nothing in it shadows a package
    main(Path(sys.argv[1]))
