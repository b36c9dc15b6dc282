"""Runs an Executable for the other CPU architecture under qemu-user."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tensmith.targets import host_cpu
from tensmith_dialect import sizes
from tensmith_runtime.executable import ENTRY_POINT
from tensmith_runtime.instructions import Buffer, Walk

ARCHITECTURE = "aarch64" if host_cpu().architecture == "x86_64" else "x86_64"
PREFIX = f"{ARCHITECTURE}-linux-gnu"


class Emulator:
    def __init__(self, folder):
        for tool in (f"{PREFIX}-gcc", f"qemu-{ARCHITECTURE}"):
            if shutil.which(tool) is None:
                pytest.skip(f"needs {tool}")
        self.folder = folder
        source = Path(__file__).with_name("foreign_runner.c")
        libraries = ["-Wl,--no-as-needed", "-lm", "-ldl"]  # fmaf, where the CPU has no FMA
        subprocess.run([f"{PREFIX}-gcc", source, "-o", folder / "runner", *libraries], check=True)

    def load(self, executable):
        """A function like the program, for one program at a time."""
        for kernel, code in executable.objects.items():
            (self.folder / f"{kernel}.o").write_bytes(code)
            rename = [f"{PREFIX}-objcopy", f"--redefine-sym={ENTRY_POINT}={kernel}", f"{kernel}.o"]
            subprocess.run(rename, cwd=self.folder, check=True)
        objects = [f"{kernel}.o" for kernel in executable.objects]
        link = [f"{PREFIX}-ld", "-shared", "-z", "noexecstack", *objects, "-o", "code.so"]
        subprocess.run(link, cwd=self.folder, check=True)
        return lambda **inputs: self.run(executable, executable.signature.arrange((), inputs))

    def run(self, executable, inputs):
        bound = executable.signature.bind(inputs) | {"$workers": 1}
        memory = bytearray()

        def place(data):
            memory.extend(bytes(-len(memory) % 64))
            memory.extend(data)
            return len(memory) - len(data)

        def reserve(size):
            return place(bytes(sizes.evaluate(size, bound)))

        def finish():
            if pending:
                memory[:] = self.launch(pending, memory)
                pending.clear()

        def read(address, length):
            finish()
            return int.from_bytes(memory[address : address + length], "little", signed=True)

        signature, pending = executable.signature, []
        late = signature.open_outputs
        starts = {
            "input": [place(array.tobytes()) for array in inputs],
            "constant": [place(array.tobytes()) for array in executable.constants],
            "output": [
                reserve(0 if at in late else x.type.bytes) for at, x in enumerate(signature.outputs)
            ],
            "workspace": [reserve(executable.workspace_bytes)],
            "status": [reserve(4)],
        }
        addresses = {
            x: starts[x.kind][x.index] + sizes.evaluate(x.offset, bound)
            for x in executable.buffers
            if x.kind in starts
        }
        walk = Walk(bound, addresses, read, lambda _, length: reserve(length), signature.pinned)
        for launch in map(executable.launches.__getitem__, walk.launches(executable.host_program)):
            buffers = [addresses[buffer] for buffer in launch.buffers]
            tasks, *passed = map(walk.number, (launch.tasks, *launch.sizes))
            counts = reserve(launch.scratch_bytes), len(buffers), len(passed)
            words = [tasks, *counts, *buffers, *passed]
            pending.append(struct.pack(f"<64s{len(words)}q", launch.kernel.encode(), *words))
        finish()
        ends = [addresses.get(Buffer("output", at), x) for at, x in enumerate(starts["output"])]
        results = tuple(
            np.ndarray(output.type.concrete_shape(bound), output.dtype, memory, at)
            for output, at in zip(signature.outputs, ends, strict=True)
        )
        return results[0] if len(results) == 1 else results

    def launch(self, records, memory):
        """The memory after these launches."""
        start = sizes.round_up(16 + sum(map(len, records)), 64)
        header = b"".join([struct.pack("<2q", start, len(records)), *records]).ljust(start, b"\0")
        (self.folder / "job").write_bytes(header + memory)
        machine = [f"qemu-{ARCHITECTURE}", "-cpu", "max", "-L", f"/usr/{PREFIX}"]
        subprocess.run([*machine, "runner", "./code.so", "job"], cwd=self.folder, check=True)
        return (self.folder / "job").read_bytes()[start:]
