"""ONNX's backend API: `prepare`, `run_model`, `run_node` and `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from tensmith import api
from tensmith.backends.registry import target_for
from tensmith.frontend.source import NeedsArguments
from tensmith.frontend.specialize import import_variant
from tensmith.frontend.table import open_source
from tensmith.options import Options
from tensmith_dialect.errors import CompileError, Error, ResourceError
from tensmith_runtime import Program


class BackendRep(base.BackendRep):
    def __init__(self, program: Program, names: Sequence[str]) -> None:
        self.program = program
        self._outputs = base.namedtupledict("Outputs", names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping by name, a sequence in the inputs' order, or the one array."""
        if isinstance(inputs, Mapping):
            results = self.program.run(inputs)
        else:
            results = self.program(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        arrays = results if isinstance(results, tuple) else (results,)
        named: tuple[Any, ...] = self._outputs(
            *(x if isinstance(x, np.ndarray | list | None) else x.numpy() for x in arrays)
        )
        return named


class Backend(base.Backend):
    """Keyword arguments go to `tensmith.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            target_for(_device(device), None)
        except (CompileError, ResourceError):
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            import_variant(open_source(model), Options())
        except Error as error:
            return isinstance(error, NeedsArguments)
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes a case's tolerances along with the options.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        program = api.compile(model, device=_device(device), **options)
        return BackendRep(program, [output.name for output in model.graph.output])

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has an array for each name among the node's. `opset_version` may be given."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, infos, outputs),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        return cls.prepare(model, device, **kwargs).run(arrays)


def _device(name: str) -> str:
    return name.lower().removesuffix(":0")


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
