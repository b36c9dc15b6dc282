"""An ONNX model as a source."""

from __future__ import annotations

import contextlib
from typing import Any

from onnx import ModelProto

from tensmith.frontend.source import Declared, Facts, Source
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module

from .files import Contents
from .model import Model
from .types import stated_type


def read(given: Any, name: str) -> Source:
    if isinstance(given, bytes | bytearray | memoryview):
        return OnnxSource(Model.parse(Contents(bytes(given)), name))
    return OnnxSource(Model.of(given) if isinstance(given, ModelProto) else Model.read(name))


class OnnxSource(Source):
    def __init__(self, model: Model) -> None:
        self.model, self.identity = model, model.identity
        inputs, names = {}, dict[str, str]()
        for name, info in model.inputs.items():
            with contextlib.suppress(CompileError):  # the import lists it among the faults
                inputs[name] = stated_type(info, names)
        super().__init__(model.name, model.weights, inputs)

    def module(self, facts: Facts) -> Module:
        from .translate import translate  # late: a warm cache needs no importer

        return translate(self.model, facts)

    def outputs(self) -> Declared:
        names: dict[str, str] = {}
        return {name: stated_type(info, names) for name, info in self.model.outputs.items()}
