"""Opens an ONNX model as a source."""

from __future__ import annotations

import copy
import hashlib
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from tensmith.frontend.source import Facts, Source
from tensmith.weights.paging import evict
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module

from .files import Contents, MappedFile
from .model import Model
from .wire import skeleton_of


def read(given: Any, name: str) -> Source:
    if isinstance(given, ModelProto):  # the caller may go on changing it
        return OnnxSource(copy.deepcopy(given), f"the model '{given.graph.name}'")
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
    model.identity = name, hashlib.sha256(skeleton).hexdigest(), onnx.__version__
    return model


class OnnxSource(Model):
    def module(self, facts: Facts) -> Module:
        from .translate import Translation  # late: a warm cache needs no importer

        return Translation(self, facts).module()
