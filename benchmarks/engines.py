"""How each engine turns a workload into a function from NumPy arrays to fresh NumPy arrays."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np

import tensmith

from .training.steps import with_jax, with_jit, with_torch
from .workload import Data, Form, ModelFile, Workload


@dataclass(frozen=True)
class Prepared:
    """Imports and downloads are done. What `build` does counts as start-up."""

    version: str
    build: Callable[[], Form]


@dataclass(frozen=True)
class Engine:
    """`form` is the field of a workload that the engine runs."""

    name: str
    form: str
    prepare: Callable[[Workload, Any, Data], Prepared]

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("tensmith")


def _tensmith(
    workload: Workload, source: Any, data: Data, profile: str, settings: tuple[str, ...] = ()
) -> Prepared:
    program = workload.program()
    # A first compilation would import these.
    for name in ("tensmith.api", "tensmith_runtime.cpu", "platformdirs", "safetensors"):
        import_module(name)
    is_model = isinstance(source, ModelFile)
    for name in ("onnx.source", "onnx.translate") if is_model else ("text",):
        import_module(f"tensmith.frontend.{name}")
    return Prepared(
        ", ".join([version("tensmith"), profile, *settings]),
        lambda: tensmith.compile(
            program,
            profile=profile,
            settings=dict.fromkeys(settings, True),
            constants=data.constants,
        ),
    )


def _jit(workload: Workload, form: Form, data: Data) -> Prepared:
    for name in ("frontend.numpy.jitted", "api"):  # a first call would import these
        import_module(f"tensmith.{name}")
    return Prepared(f"{version('tensmith')}, default, jit", lambda: tensmith.jit(form))


def _numpy(workload: Workload, form: Form, data: Data) -> Prepared:
    try:
        from threadpoolctl import threadpool_info

        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        blas = " ".join(f"{pool['internal_api']} {pool.get('architecture', '')}" for pool in pools)
    except ImportError:
        blas = ""
    call = partial(form, **data.constants) if data.constants else form
    call(*data.inputs.values())  # a form may import SciPy
    return Prepared(f"{np.__version__}, {blas or 'BLAS kernel unknown'}", lambda: call)


def _library(workload: Workload, form: Form, data: Data, name: str) -> Prepared:
    call = partial(form, import_module(name), int(os.environ["OMP_NUM_THREADS"]), **data.constants)
    call(*data.inputs.values())  # SciPy imports its parts late
    return Prepared(version(name), lambda: call)


def _onnx_model(nodes: str, data: Data) -> bytes:
    from onnx import helper, numpy_helper, parser

    model = parser.parse_model(
        f'<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]> main () => (y) {{ {nodes} }}'
    )
    for name, array in data.inputs.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in data.constants.items())
    return bytes(model.SerializeToString())


def onnxruntime_session(
    model: str | bytes, names: tuple[str, ...], threads: int | None = None
) -> Form:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or int(os.environ["OMP_NUM_THREADS"])
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _onnxruntime(workload: Workload, form: str | ModelFile, data: Data) -> Prepared:
    import onnxruntime

    model = form.path() if isinstance(form, ModelFile) else _onnx_model(form, data)
    return Prepared(onnxruntime.__version__, lambda: onnxruntime_session(model, tuple(data.inputs)))


def _onnxruntime_fused(workload: Workload, kind: str, data: Data) -> Prepared:
    """A session alone does not find the attention in an exported model. This tool does."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    assert isinstance(workload.onnx, ModelFile)
    path = workload.onnx.path()

    def build() -> Form:
        fused = optimize_model(path, kind, opt_level=0)
        fused.topological_sort()
        return onnxruntime_session(fused.model.SerializeToString(), tuple(data.inputs))

    return Prepared(f"{onnxruntime.__version__}, after its transformer optimizer", build)


def _openvino(workload: Workload, file: ModelFile, data: Data, precision: str = "f32") -> Prepared:
    # Importing OpenVINO reports to its makers, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    if precision == "bf16" and "BF16" not in openvino.Core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    ):
        raise tensmith.ResourceError("OpenVINO does not multiply bf16 on this CPU")
    path = file.path()
    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # its own choice is bf16 where the CPU has that
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"]),
    }

    def build() -> Form:
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda *arrays: request.infer(
            dict(zip(data.inputs, arrays, strict=True)), share_inputs=True
        ).to_tuple()

    return Prepared(f"{openvino.__version__}, {precision}", build)


def _torch(workload: Workload, form: Form, data: Data, compiled: bool) -> Prepared:
    import torch

    torch.set_grad_enabled(False)
    weights = {name: torch.from_numpy(array) for name, array in data.constants.items()}
    function: Form = partial(form, torch, **weights)
    if compiled:
        import torch._inductor.compile_fx

        # Freezing makes a module's parameters constants, which Inductor then packs.
        torch._inductor.config.freezing = True

        class Model(torch.nn.Module):
            def forward(self, *tensors: Any) -> Any:
                return form(torch, *tensors, **{name: getattr(self, name) for name in weights})

        model = Model().eval()
        for name, weight in weights.items():
            model.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
        torch.compiler.reset()  # it would count an earlier workload as a recompilation
        function = torch.compile(model, fullgraph=True, dynamic=False)

    def call(*arrays: Any) -> Any:
        results = function(*map(torch.from_numpy, arrays))
        return [x.numpy() for x in results] if type(results) is tuple else results.numpy()

    return Prepared(str(torch.__version__), lambda: call)


def _module(workload: Workload, pretrained: Any, data: Data, backend: str | None) -> Prepared:
    import torch

    torch.set_grad_enabled(False)
    model = pretrained.load([*data.inputs])
    if backend:
        import torch._inductor.compile_fx  # both back ends would import much of it

        torch._inductor.config.freezing = backend == "inductor"
        torch._dynamo.lookup_backend(backend)
        model = torch.compile(model, backend=backend, fullgraph=True)

    def call(*arrays: Any) -> Any:
        return model(*map(torch.from_numpy, arrays)).numpy()

    return Prepared(str(torch.__version__), lambda: call)


def _xla(workload: Workload, form: Form, data: Data) -> Prepared:
    import jax

    jax.devices()  # starting the backend belongs with the imports
    jax.config.update("jax_enable_x64", workload.jax_x64)
    function = jax.jit(partial(form, jax, **data.constants))

    def call(*arrays: Any) -> Any:
        results = function(*arrays)
        return [*map(np.asarray, results)] if isinstance(results, tuple) else np.asarray(results)

    return Prepared(f"JAX {jax.__version__}", lambda: call)


def _from_stablehlo(workload: Workload, form: Form, data: Data) -> Prepared:
    """What XLA is given, as text. Tracing it counts with the imports."""
    import jax

    jax.config.update("jax_enable_x64", workload.jax_x64)
    function = jax.jit(partial(form, jax, **data.constants), keep_unused=True)
    text = function.lower(*data.inputs.values()).as_text()
    for name in ("tensmith.frontend.mlir.source", "tensmith.frontend.text", "tensmith_runtime.cpu"):
        import_module(name)
    return Prepared(
        f"{version('tensmith')}, default", lambda: tensmith.compile(tensmith.parse(text))
    )


def _step_with_jit(workload: Workload, model: Any, data: Data) -> Prepared:
    for name in ("frontend.numpy.jitted", "api"):  # a first call would import these
        import_module(f"tensmith.{name}")
    return Prepared(f"{version('tensmith')}, default", partial(with_jit, model, data.constants))


def _step_with_torch(workload: Workload, model: Any, data: Data, backend: str | None) -> Prepared:
    import torch

    if backend:
        torch._dynamo.lookup_backend(backend)
    train = partial(with_torch, model, data.constants, torch, backend)
    return Prepared(str(torch.__version__), train)


def _step_with_jax(workload: Workload, model: Any, data: Data) -> Prepared:
    import jax

    jax.devices()
    return Prepared(f"JAX {jax.__version__}", partial(with_jax, model, data.constants, jax))


_ENGINES = (
    Engine("tensmith", "source", partial(_tensmith, profile="approximate")),
    Engine("tensmith-default", "source", partial(_tensmith, profile="default")),
    Engine(
        "tensmith-bf16",
        "source",
        partial(_tensmith, profile="default", settings=("bf16-dots",)),
    ),
    Engine("tensmith-stablehlo", "jax", _from_stablehlo),
    Engine("tensmith-torch", "module", partial(_module, backend="tensmith")),
    Engine("tensmith-jit", "jit", _jit),
    Engine("numpy", "numpy", _numpy),
    Engine("scipy", "scipy", partial(_library, name="scipy")),
    Engine("ducc0", "ducc0", partial(_library, name="ducc0")),
    Engine("onnxruntime", "onnx", _onnxruntime),
    Engine("onnxruntime-fused", "transformer", _onnxruntime_fused),
    Engine("openvino", "model_file", _openvino),
    Engine("openvino-bf16", "model_file", partial(_openvino, precision="bf16")),
    Engine("torch", "torch", partial(_torch, compiled=False)),
    Engine("torch-compile", "torch", partial(_torch, compiled=True)),
    Engine("eager", "module", partial(_module, backend=None)),
    Engine("inductor", "module", partial(_module, backend="inductor")),
    Engine("xla", "jax", _xla),
    Engine("tensmith-step", "trained", _step_with_jit),
    Engine("tensmith-torch-step", "trained", partial(_step_with_torch, backend="tensmith")),
    Engine("eager-step", "trained", partial(_step_with_torch, backend=None)),
    Engine("inductor-step", "trained", partial(_step_with_torch, backend="inductor")),
    Engine("xla-step", "trained", _step_with_jax),
)

ENGINES = {engine.name: engine for engine in _ENGINES}
