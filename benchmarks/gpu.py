"""`python -m benchmarks.gpu`: races PyTorch, and through it cuBLAS and cuDNN, on a real device."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, TextIO

import click
import numpy as np

import tensmith
from tensmith_dialect.errors import did_you_mean
from tensmith_runtime.cuda.program import CudaProgram

from .suite import WORKLOADS

# Filling this much evicts every device's L2 cache. A few fills also keep the GPU busy until the
# launches behind them are queued, so that the host's time stays out of the events.
_FILLED_BYTES, _FILLS = 256 << 20, 8
# Of the largest result in f64.
_TOLERANCES = {"f32": 1e-4, "tf32": 5e-3, "f16": 5e-3, "bf16": 4e-2}
_COPY_AIM = 0.85
ROUNDS = 30


@dataclass(frozen=True)
class Case:
    """A workload in a format, with other strings in its text for its sizes."""

    workload: str
    format: str = "f32"
    sizes: Mapping[str, str] = field(default_factory=dict)
    is_memory_bound: bool = False
    aim: float | None = None  # of the peer's speed

    @property
    def name(self) -> str:
        return f"{self.workload}_{self.format}"

    def module(self) -> tensmith.Module:
        text = WORKLOADS[self.workload].path().read_text().replace("0xFF800000", "-inf")
        for old, new in self.sizes.items():
            text = text.replace(old, new)
        return tensmith.parse(text.replace("f32", self.format.replace("tf32", "f32")))


_SQUARE, _MANY = {"1024": "4096"}, str(1 << 25)
CASES = (
    Case("matmul", "f16", _SQUARE, aim=0.6),
    *(Case("matmul", format, _SQUARE) for format in ("bf16", "tf32", "f32")),
    *(Case("attention", format, {"[S]": "2048"}) for format in ("f16", "f32")),
    *(Case("conv3x3", format, {"<1x": "<32x"}) for format in ("f16", "f32")),
    Case("ffn", "f16", {"[T]": "4096"}),
    Case("gemv", sizes={"4096": "8192"}, is_memory_bound=True),
    Case("softmax", sizes={"?x?": "32768x1024"}, is_memory_bound=True),
    Case("layer_norm", sizes={"[T]": "32768"}, is_memory_bound=True),
    Case("pointwise", sizes={"[N]": _MANY}, is_memory_bound=True),
    Case("scan", sizes={"[N]": _MANY}, is_memory_bound=True),
)


@dataclass(frozen=True)
class Result:
    name: str
    instructions: list[str]
    error: float
    is_right: bool
    seconds: float
    peer_seconds: float
    copy_share: float | None  # its compulsory bytes in its time, over the device's rate of copying
    aim_is_met: bool | None


class Bench:
    """Times work on the legacy default stream with CUDA events, from a cold cache."""

    def __init__(self, torch: Any, device: str, rounds: int, filled_bytes: int) -> None:
        self.torch, self.device, self.rounds = torch, device, rounds
        self.filler = torch.empty(filled_bytes, dtype=torch.uint8, device=device)
        copy = partial(torch.empty_like(self.filler).copy_, self.filler)
        (seconds,) = self.medians(partial(self.between_events, copy))
        self.copy_rate = 2 * filled_bytes / seconds

    def fill(self) -> None:
        for _ in range(_FILLS):
            self.filler.zero_()

    def between_events(self, work: Callable[[], object]) -> float:
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.fill()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def medians(self, *entrants: Callable[[], float]) -> list[float]:
        """They take turns, after a round that warms them up."""
        rounds = [[entrant() for entrant in entrants] for _ in range(1 + self.rounds)]
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]

    def race(self, case: Case) -> Result:
        torch, workload, module = self.torch, WORKLOADS[case.workload], case.module()
        random, arrays, tensors = np.random.default_rng(0), {}, {}
        for port, argument in zip(module.entry.inputs, module.entry.arguments, strict=True):
            drawn = random.standard_normal(argument.tensor.concrete_shape({}), np.float32)
            if port.name in workload.constants and drawn.ndim > 1:
                drawn *= np.float32(max(drawn.shape) ** -0.5)
            arrays[port.name] = drawn.astype(dtype := argument.tensor.element.dtype)
            tensors[port.name] = torch.from_numpy(drawn).to(self.device, getattr(torch, dtype.name))
        is_tf32 = case.format == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_tf32
        program = tensmith.compile(
            module,
            device="cuda",
            settings={"tensor-cores": "tf32" if is_tf32 else "half"},
            constants={name: arrays[name] for name in workload.constants},
        )
        inputs = {input.name: tensors[input.name] for input in program.inputs}
        assert workload.torch is not None and isinstance(program, CudaProgram)
        ours = torch.from_dlpack(program.run(inputs))
        exact = workload.torch(torch, *(x.double() for x in tensors.values()))
        error = float((ours.double() - exact).abs().max() / exact.abs().max())
        seconds, peer_seconds = self.medians(
            partial(program.time_behind, self.fill, inputs),
            partial(self.between_events, partial(workload.torch, torch, *tensors.values())),
        )
        moved = sum(x.nbytes for x in (ours, *tensors.values()))
        share = moved / seconds / self.copy_rate if case.is_memory_bound else None
        is_met = None if case.aim is None else peer_seconds / seconds >= case.aim
        names = (name for launch in program.plan["launches"] for name in launch["instructions"])
        return Result(
            case.name,
            sorted(set(names)),
            error,
            error <= _TOLERANCES[case.format],
            seconds,
            peer_seconds,
            share,
            is_met if share is None else share >= _COPY_AIM,
        )


def open_bench(rounds: int) -> tuple[Bench, str]:
    """The bench, and the device's name."""
    try:
        import torch
    except ImportError:
        raise click.ClickException("the race needs PyTorch: pip install torch") from None
    if not torch.cuda.is_available():
        raise click.ClickException("the race needs an NVIDIA GPU, and a CUDA build of PyTorch")
    torch.backends.cudnn.benchmark = True
    return Bench(torch, "cuda", rounds, _FILLED_BYTES), torch.cuda.get_device_name()


def cells(result: Result) -> dict[str, str]:
    return {
        "Case": result.name,
        "Instructions": ", ".join(result.instructions),
        "ms": f"{1000 * result.seconds:.3f}",
        "PyTorch, ms": f"{1000 * result.peer_seconds:.3f}",
        "Of its speed": f"{result.peer_seconds / result.seconds:.0%}",
        "Of copying": "" if result.copy_share is None else f"{result.copy_share:.0%}",
        "Aim": {None: "", True: "met", False: "missed"}[result.aim_is_met],
        "Error": f"{result.error:.1e}" + " WRONG" * (not result.is_right),
    }


@click.command(epilog=f"Cases: {', '.join(case.name for case in CASES)}.")
@click.argument("names", nargs=-1)
@click.option(
    "--rounds", type=click.IntRange(1), default=ROUNDS, show_default=True, help="Turns each."
)
@click.option("--json", "json_file", type=click.File("w"), help="Also write every figure here.")
def main(names: Sequence[str], rounds: int, json_file: TextIO | None) -> None:
    """Races Tensmith against PyTorch on this machine's GPU, on the cases NAMES or on all.

    The exit status is 1 if a result is wrong.
    """
    known = {case.name: case for case in CASES}
    for name in names:
        if name not in known:
            raise click.UsageError(f"unknown case '{name}'{did_you_mean(name, known)}")
    (bench, device), results = open_bench(rounds), []
    click.echo(f"{device}, which copies {bench.copy_rate / 1e9:.0f} GB/s\n")
    for name in names or known:
        try:
            results.append(bench.race(known[name]))
        except tensmith.Error as error:
            raise click.ClickException(f"{name}: {error}") from None
        row = cells(results[-1])
        if len(results) == 1:
            click.echo(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        click.echo(f"| {' | '.join(row.values())} |")
    if json_file:
        report = {"version": 1, "card": device, "copy_bytes_per_second": bench.copy_rate}
        click.echo(json.dumps(report | {"cases": list(map(asdict, results))}, indent=2), json_file)
    if not all(result.is_right for result in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
