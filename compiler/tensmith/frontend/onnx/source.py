"""Opens an ONNX model as a source."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensmith.frontend.source import Facts, ListedNode, NeedsArguments, Source
from tensmith.options import Options
from tensmith.weights.paging import evict
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_runtime import Program

from .files import Contents, MappedFile
from .model import Model
from .package import ModelProto, build
from .types import is_structured
from .wire import skeleton_of


def read(given: Any, name: str) -> Source:
    if isinstance(given, ModelProto):  # the caller may go on changing it
        return OnnxSource(copy.deepcopy(given), f"the model '{given.graph.name}'")
    from google.protobuf.message import DecodeError  # late: `onnx` is what a user has to install

    try:
        is_data = isinstance(given, bytes | bytearray | memoryview)
        file = Contents(bytes(given)) if is_data else MappedFile(Path(name))
        proto = ModelProto.FromString(skeleton := skeleton_of(file.data))
    except OSError as error:
        raise CompileError(f"cannot read {name}: {error.strerror}") from None
    except (ValueError, DecodeError, RecursionError) as error:
        raise CompileError(f"{name} is truncated, or is not an ONNX model: {error}") from None
    evict(file.view(0, len(file.data)))
    model = OnnxSource(proto, name, file)
    model.identity = name, hashlib.sha256(skeleton).hexdigest(), build()
    if not model.weights.has_sparse:  # which may be made of tensors outside the skeleton
        model.identified = frozenset(model.weights.private)
    return model


class OnnxSource(Model):
    def program(self, options: Options, compile: Callable[[Source, Options], Program]) -> Program:
        if not any(map(is_structured, (*self.proto.graph.input, *self.proto.graph.output))):
            return compile(self, options)
        from .structures import StructuredProgram  # late: most models need none of it

        return StructuredProgram(self, options, compile)

    def listing(self) -> list[ListedNode]:
        from .listing import listed  # late: only `explore` shows it

        return [*map(listed, self.proto.graph.node)]

    def module(self, facts: Facts) -> Module:
        from .translate import Translation  # late: a warm cache needs no importer

        for name in (name for name, info in self.input_infos.items() if is_structured(info)):
            what = f"the input '{name}' of {self.name} is a sequence or an optional"
            raise NeedsArguments(f"{what}: only calls of a compiled program can give one")
        return Translation(self, facts).module()
