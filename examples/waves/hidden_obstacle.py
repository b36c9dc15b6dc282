"""Recovers a hidden obstacle from the echoes at a ring of sensors, by gradient descent.

python examples/waves/hidden_obstacle.py [--rounds 60] [--size 96] [--device cpu] [FOLDER]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from double_slit import colored, png
from numpy.typing import NDArray
from rich.progress import track

import tensmith

Field = NDArray[np.float32]
SPEED, CONTRAST = 0.6, 0.15  # cells a step in open water, and how much slower the obstacle is
SHOTS, SENSORS = 6, 48


def tank(size: int) -> tuple[dict[str, Any], Field]:
    """What is known of the experiment, and the obstacle: a horseshoe with a pebble in it."""
    y, x = (np.mgrid[:size, :size] + 0.5) / size - 0.5
    radius, turns = np.hypot(x, y), np.arange(SENSORS) * 2 * np.pi / SENSORS
    rows, columns = ((0.5 + 0.38 * f(turns)) * size for f in (np.sin, np.cos))
    sensors = rows.astype(int), columns.astype(int)
    sources = np.zeros((SHOTS, size, size), np.float32)
    sources[range(SHOTS), *(along[:: SENSORS // SHOTS] for along in sensors)] = 1
    phase = np.arange(2 * size) / 5 - 3
    known = {
        "sensors": sensors,
        "sources": sources,
        "pulse": np.float32((1 - 2 * phase**2) * np.exp(-(phase**2))),
        "keep": np.float32(1 - 40 * np.maximum(np.maximum(abs(x), abs(y)) - 0.4, 0) ** 2),
        "searched": radius < 0.32,
    }
    horseshoe = (abs(radius - 0.19) < 0.04) & (x < 0.1)
    return known, np.float32(horseshoe | (np.hypot(x - 0.05, y + 0.03) < 0.05))


def simulate(obstacle: Field, known: dict[str, Any]) -> tuple[Field, Field]:
    """The damped wave equation by leapfrog. It gives the last waves, and what the sensors saw."""
    stiffness = (SPEED * (1 - CONTRAST * obstacle * known["searched"])) ** 2

    def step(waves: tuple[Field, Field], push: float) -> tuple[tuple[Field, Field], Field]:
        u, previous = waves
        p = np.pad(u, ((0, 0), (1, 1), (1, 1)))
        curvature = p[:, :-2, 1:-1] + p[:, 2:, 1:-1] + p[:, 1:-1, :-2] + p[:, 1:-1, 2:] - 4 * u
        new = u + known["keep"] * (u - previous) + stiffness * curvature + push * known["sources"]
        return (new, u), new[:, *known["sensors"]]

    calm = np.zeros_like(known["sources"])
    (last, _), echoes = tensmith.scan(step, (calm, calm), known["pulse"])
    return last, echoes


def improve(guess: Field, drift: Field, heard: Field, known: dict[str, Any]) -> float:
    """One round of descent with momentum, in place. The gradient runs through every time step."""
    misfit, slope = tensmith.value_and_grad(
        lambda obstacle: ((simulate(obstacle, known)[1] - heard) ** 2).sum()
    )(guess)
    drift[...] = 0.9 * drift - 0.03 * slope / (abs(slope).max() + 1e-9)
    guess[...] = np.clip(guess + drift, 0, 1)
    return misfit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--size", type=int, default=96, help="in cells, at least 32")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.size < 32 or arguments.rounds < 1:
        parser.error("it takes at least 32 cells and one round")

    known, obstacle = tank(arguments.size)
    run, descend = (tensmith.jit(f, device=arguments.device) for f in (simulate, improve))
    heard, (guess, drift) = run(obstacle, known)[1], np.zeros((2, *obstacle.shape), np.float32)
    rounds = track(range(arguments.rounds), "Descending")
    misfits = [descend(guess, drift, heard, known) for _ in rounds]
    print(f"the misfit fell from {misfits[0]:.3g} to {misfits[-1]:.3g}")
    print(f"{((guess > 0.5) != obstacle).sum()} of {obstacle.size} cells are wrong")

    sensors = np.zeros(obstacle.shape, bool)
    sensors[known["sensors"]] = True
    waves = run(obstacle, known | {"pulse": known["pulse"][: arguments.size]})[0][0]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, field in ("waves", 2 * waves), ("obstacle", obstacle / 2), ("recovered", guess / 2):
        path = arguments.folder / f"{name}.png"
        path.write_bytes(png(colored(field, sensors).repeat(4, 0).repeat(4, 1)))
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
