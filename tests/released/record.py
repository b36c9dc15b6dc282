"""Made files/, with the released compiler: `python -m tests.released.record`. See README.md."""

import io
import json
import lzma
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensmith
from tests.released.folders import path_of
from tests.released.programs import EXAMPLES, FILES, PICKLED, SAVED, STAGED, X86
from tests.released.spread import GROUPS, digests
from tests.released.surface import surface


def store(name, data):
    data = data.encode() if isinstance(data, str) else data
    path_of(name).parent.mkdir(exist_ok=True)
    with open(path_of(name), "xb") as file:
        file.write(lzma.compress(data) if name.endswith(".xz") else data)


def command(name, example, target, *flags):
    """Its standard output and its standard error."""
    Path("model.mlir").write_text(example.source)
    np.savez("weights.npz", **example.constants)
    options = ["--target", target, "--profile", example.profile, "--constants", "weights.npz"]
    line = [sys.executable, "-m", "tensmith", name, "model.mlir", *options, *flags]
    done = subprocess.run(line, text=True, capture_output=True, check=True)
    return done.stdout, done.stderr


def record_stages(name, target):
    example, stages = EXAMPLES[name], {}
    stages[command("opt", example, target)[0].strip()] = "parse"
    _, printed = command("opt", example, target, "--all-passes", "--print-after-all")
    _, *parts = re.split(r"// ----- after (\S+) -----\n", printed)
    for stage, text in zip(parts[::2], parts[1::2], strict=True):
        stages.setdefault(text.strip(), stage)
    generic, _ = command("opt", example, target, "--all-passes", "--generic", "--locations")
    stages[generic.strip()] = "all-in-generic-form"
    texts = (f"// ----- after {stage} -----\n{text}\n" for text, stage in stages.items())
    store(f"{name}.{target}.mlir.xz", "".join(texts))
    store(f"{name}.{target}.plan.json.xz", command("plan", example, target, "--json")[0])


def record_results():
    results = {}
    for name, example in EXAMPLES.items():
        inputs = {key: x.copy() for key, x in example.inputs.items()}
        exact = tensmith.interpret(
            tensmith.parse(example.source), inputs, constants=example.constants
        )
        for at, x in enumerate(example.run(example.compile(X86))):
            wanted = exact[at] if isinstance(exact, tuple) else exact
            share = 1e-5 if example.profile == "reproducible" else 1e-2
            np.testing.assert_allclose(x, wanted, atol=share * np.abs(wanted).max())
            results[f"{name}.{at}"] = x
    np.savez_compressed(buffer := io.BytesIO(), **results)
    store("results.npz", buffer.getvalue())


def record_tuning(name, target):
    """A search finds other winners each time, so these are the defaults, with another tile."""
    from tensmith.cache.tuning import store_records
    from tensmith.lower.schedules import fingerprint
    from tensmith.pipeline import PIPELINE
    from tensmith.targets import target_named

    example, machine = EXAMPLES[name], target_named(target)
    names = [step.transform.name for step in PIPELINE]
    pipeline, options = ",".join(names[: names.index("schedule")]), example.options(target)
    fused = tensmith.run_passes(tensmith.parse(example.source), pipeline, **options)
    scheduled = tensmith.run_passes(fused, "schedule", **options)
    records = {}
    for op, settled in zip(fused.entry.body.ops, scheduled.entry.body.ops, strict=True):
        if op.name == "kernel.compute":
            settings = settled["schedule"]
            changes = {"tile_rows": 2} if "tile_rows" in settings and target == X86 else {}
            records[fingerprint(op, machine)] = {**settings, **changes}
    return store_records(machine, records)


def main():
    FILES.mkdir()
    os.chdir(tempfile.mkdtemp())
    os.environ.update(TENSMITH_CACHE_SIZE="0")
    store("surface.txt", "".join(f"{fact}\n" for fact in sorted(surface())))
    store("bits.json", json.dumps({name: digests(name) for name in GROUPS}, indent=1) + "\n")
    record_results()
    for name, target in STAGED:
        record_stages(name, target)
    for name, target in SAVED:
        EXAMPLES[name].compile(target).save("model.tsm")
        store(f"{name}.{target}.tsm.xz", Path("model.tsm").read_bytes())
    for name, target in PICKLED:
        store(f"{name}.{target}.pickle.xz", pickle.dumps(EXAMPLES[name].compile(target)))
    executable = EXAMPLES["layer"].compile("sm_80").executable
    store("layer.executable.pickle.xz", pickle.dumps(executable))
    for name, example in EXAMPLES.items():
        store(f"{name}.module.pickle.xz", pickle.dumps(tensmith.parse(example.source)))
    for name in "loops", "layer":
        command("emit", EXAMPLES[name], "sm_80", "-o", name)
        store(f"{name}.launch.json.xz", Path(name, "launch.json").read_bytes())
    store("launch.schema.json.xz", Path("layer", "launch.schema.json").read_bytes())
    os.environ.update(TENSMITH_CACHE_SIZE="1M", TENSMITH_CACHE_DIR="cache")
    for path in {record_tuning(name, target) for name, target in STAGED}:
        store(path.name, path.read_bytes())
    plans = {f"{name}.{target}": EXAMPLES[name].compile(target).plan for name, target in STAGED}
    tuned = {key: [x["schedule"] for x in p["launches"] if x["tuned"]] for key, p in plans.items()}
    store("tuned.json.xz", json.dumps(tuned, indent=1) + "\n")


if __name__ == "__main__":
    main()
