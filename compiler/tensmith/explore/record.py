"""A compilation as the data that the page shows.

The `index` is read when the page opens. Text is most of the data, so each function and each
kernel's code is a chunk of its own, which the page unpacks when it is first shown. The scripts
come in the same file as the data, so this is no format that anything else has to read.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.registry import backend_for
from tensmith.frontend.source import ListedNode
from tensmith.lower.lowering import lower
from tensmith.lower.request import Request
from tensmith.options import Options
from tensmith.passes.discardable import is_launch, nodes_of
from tensmith.pipeline import BACK
from tensmith.report.plan import plan_of
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Function, Module, Op
from tensmith_runtime import Executable

from .changes import changes
from .dataflow import Dataflow, dataflow_of, planned_dataflow
from .listings import Listing, listing_of
from .origins import Origins, Sources
from .places import Places, lines_of
from .stages import Compilation, Stage


class Record:
    def __init__(self, places: Places, source: Module | None) -> None:
        self.index: dict[str, Any] = {"stages": []}
        self.chunks: list[dict[str, Any]] = []
        self._places, self._origins = places, Origins(places, source)
        self._listings: dict[Function, Listing] = {}
        self._chunk_numbers: dict[object, int] = {}
        self._groups: dict[Sources, int] = {(): 0}  # lines name their sources by these numbers

    @staticmethod
    def of_stages(
        name: str, listing: Sequence[ListedNode] | None, compilation: Compilation, options: Options
    ) -> Record:
        """`listing` is that of the source, if it is a model."""
        stages, requests = compilation.stages, compilation.requests
        record, lowered = Record(Places(name, listing), stages[0].module), stages[-1].module
        at = max(at for at, stage in enumerate(stages) if stage.name == lower.name)
        fused = stages[at - 1].module.entry
        kernels = [op for op in fused.ops if op.name == "kernel.compute" or is_launch(op)]
        launches = [*zip(kernels, filter(is_launch, lowered.entry.ops), strict=True)]
        record._add_stages(stages[:at])
        for kernel, launch in launches:
            if kernel.name == "kernel.compute":
                record._origins.lowered(launch["kernel"], requests[launch["kernel"]].op, kernel)
        record._add_stages(stages[at:], stages[at - 1])
        plan = plan_of(stages[-1 - len(BACK)].module, lowered, options)
        record._finish(name, plan, dataflow_of(lowered))
        texts = record._texts(lowered, requests, options)
        record._add_launches(launches, record._listings[fused], texts)
        return record

    @staticmethod
    def of_saved(name: str, executable: Executable) -> Record:
        """It holds no IR, and of a CPU's code only the machine's own bytes."""
        record, plan = Record(Places(name, None), None), executable.plan
        known = (launch.location for launch in executable.launches if launch.location)
        texts = {location.file: location.source for location in known}
        for node in plan["nodes"]:
            found = re.fullmatch(r"(.*):(\d{1,9}):\d+", str(node.get("location")))
            at = found and Location(found[1], int(found[2]), 1, texts.get(found[1], ""))
            record._origins.of_node(node["id"], at)
        record._finish(name, plan, planned_dataflow(plan, executable.signature))
        code = record._chunk(lines_of(_decoded(executable.code))) if executable.code else None

        def sources(nodes: Sequence[int]) -> list[int]:
            return [origin for node in nodes for origin in record._origins.of_node(node)]

        record.index["launches"] = [
            {"own": nodes, "sources": sources(nodes), "code": code}
            for nodes in (launch["nodes"] for launch in plan["launches"])
        ]
        return record

    def data(self) -> dict[str, Any]:
        """The index, with the tables that its numbers and those of the chunks point into."""
        tables = {"origins": [*self._origins.numbers], "groups": [*self._groups]}
        return {**self.index, **tables, "files": self._places.files()}

    def _finish(self, name: str, plan: Mapping[str, Any], flow: Dataflow) -> None:
        self.index |= {"name": name, "plan": plan, "reads": flow.reads, "ports": flow.ports}

    def _chunk(self, lines: Sequence[str], sources: Sequence[Sources] = ()) -> int:
        groups = [self._groups.setdefault(x, len(self._groups)) for x in sources]
        number = self._chunk_numbers.setdefault((*lines, *groups), len(self.chunks))
        if number == len(self.chunks):
            self.chunks.append({"lines": lines, "groups": groups})
        return number

    def _listed(self, module: Module) -> list[Listing]:
        for function in module.functions.values():
            if function not in self._listings:
                self._listings[function] = listing_of(function, self._origins)
        return [self._listings[function] for function in module.functions.values()]

    def _add_stages(self, stages: Sequence[Stage], previous: Stage | None = None) -> None:
        shown = self.index["stages"]
        for stage in stages:
            before = self._listed(previous.module) if previous else []
            if previous and previous.module.entry is not stage.module.entry:
                self._origins.follow(previous.module.entry, stage.module.entry)
            after, previous = self._listed(stage.module), stage
            record: dict[str, Any] = {"name": stage.name, "summary": stage.summary}
            record["seconds"] = stage.seconds
            if shown and [x.lines for x in before] == [x.lines for x in after]:
                record |= {"chunks": shown[-1]["chunks"], "changes": None, "groups": None}
            else:
                record["chunks"] = [self._chunk(x.lines, x.sources) for x in after]
                record["changes"] = changes(before, after) if shown else None
                groups = Counter(x for at in record["chunks"] for x in self.chunks[at]["groups"])
                record["groups"] = [*groups.items()]  # with how many lines each has
            shown.append(record)

    def _texts(
        self, lowered: Module, requests: Mapping[str, Request], options: Options
    ) -> dict[str, dict[str, Any]]:
        """For each loop function: its loops and code, and the first one that has the same code."""
        self.index["language"], format = next(iter(backend_for(options.target).formats.items()))
        assert format.text is not None
        entry, texts = lowered.entry, dict[str, dict[str, Any]]()
        firsts = {request: name for name, request in reversed([*requests.items()])}
        for name, symbol in symbols_of(lowered).items():
            function = lowered.functions[name]
            alone, loops = Module.of(entry, function), self._listings[function]
            text = _decoded(format.text(alone, options.target))
            derived = function.attributes.get("loop.derived", {})
            texts[name] = {
                "loops": self._chunk(loops.lines, loops.sources),
                "code": self._chunk(lines_of(text.replace(symbols_of(alone)[name], symbol))),
                "sharing": firsts[requests[name]] if name in requests else name,
                "passed": {x: str(size) for x, size in derived.items() if not x.startswith("$")},
            }
        return texts

    def _add_launches(
        self,
        launches: Sequence[tuple[Op, Op]],
        fused: Listing,
        texts: Mapping[str, Mapping[str, Any]],
    ) -> None:
        first, last = dict[Op | None, int](), dict[Op | None, int]()
        for at, op in enumerate(fused.ops):
            first.setdefault(op, at)
            last[op] = at
        chunk = self._chunk(fused.lines, fused.sources)
        computed = [self._origins.computed_in(kernel) for kernel, _ in launches]
        anywhere = set[int]().union(*computed)
        self.index["launches"] = []
        for (kernel, launch), here in zip(launches, computed, strict=True):
            # A launch that reads a convolution's result through its layout has its node too.
            own = [node for node in nodes_of(launch) if node in here or node not in anywhere]
            shown = {"own": own or nodes_of(launch), "sources": self._origins.of_kernel(kernel)}
            shown["fused"] = [chunk, first[kernel], last[kernel] + 1]
            code = texts[launch["kernel"]] if launch.name == "loop.launch" else {}
            self.index["launches"].append({**shown, **code})


def _decoded(code: str | bytes) -> str:
    return code.decode(errors="replace") if isinstance(code, bytes) else code
