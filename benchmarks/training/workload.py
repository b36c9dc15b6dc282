"""A model as a workload. Its constants are the state that training starts from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benchmarks.workload import Check, Form, Workload, distance, widened
from tensmith_dialect.types import Array

from .models import Model
from .steps import Trainer, with_torch

# A rounding may take a unit across its ReLU's kink, or turn Adam's first step of a weight around.
_TOLERANCE = 1e-2


class TrainingWorkload(Workload):
    def first_results(self, call: Form, arguments: Sequence[Array]) -> list[Array]:
        """The loss, and how a step has changed the parameters, their moments and the buffers."""
        assert isinstance(call, Trainer)
        loss, start = call(*arguments), iter(self.draw().constants.values())
        weights, means, buffers = ([*map(np.asarray, part)] for part in call.state())
        changes = ([x - next(start) for x in part] for part in (weights, buffers))
        return [loss, *(np.concatenate(part, None) for part in (means, *changes) if part)]

    def reference(self) -> list[Array]:
        """Eager mode's, in float64."""
        import torch

        data = self.draw()
        trainer = with_torch(self.trained, widened(data.constants), torch, None)
        return self.first_results(trainer, [*widened(data.inputs).values()])


def training(name: str, model: Model) -> Workload:
    start = model.parameters() | model.buffers()
    check = {"check": Check(distance), "tolerance": _TOLERANCE}
    return TrainingWorkload(name, "", 1.2, model.batch(), start, trained=model, **check)
