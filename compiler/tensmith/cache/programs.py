"""A module's blueprint from the disk. A hit imports none of the passes and no back end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tensmith.options import Options
from tensmith.passes.progress import progress
from tensmith.weights.blueprint import Blueprint
from tensmith.weights.reads import Watched
from tensmith_dialect.ir import Module
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_runtime import Timing

from .slots import Slot, program_slot
from .tuning import with_tuning


@rare_collections()
@ieee_arithmetic()
def remembered(
    module: Module | str, options: Options, timing: Timing, compile: Callable[[Options], Blueprint]
) -> Blueprint:
    """For a module or its digest, the result of an equal compilation. Or else that of `compile`,
    under the stored tuning records."""
    with timing.stage("cache"):
        options = with_tuning(options)
        slot = program_slot(module, options)
        if found := _hit(slot, timing):
            return found
    with progress(timing):
        if slot is None:
            return compile(options)
        timing.disk_cache, watched = "miss", Watched(options.constants)
        blueprint = compile(replace(options, constants=watched))
    if not any(each.executable.externals for each in blueprint.walk()):
        with timing.stage("cache"):
            slot.store(blueprint, watched.reads)
    return blueprint


def recall(module_digest: str, options: Options, timing: Timing) -> Blueprint | None:
    """What `remembered` would give for that module, if the disk holds it."""
    with timing.stage("cache"):
        return _hit(program_slot(module_digest, with_tuning(options)), timing)


def _hit(slot: Slot[Blueprint] | None, timing: Timing) -> Blueprint | None:
    if blueprint := None if slot is None else slot.load():
        kernels = ({x.kernel for x in each.executable.launches} for each in blueprint.walk())
        timing.disk_cache = "hit"
        timing.kernels_reused += sum(map(len, kernels))
    return blueprint
