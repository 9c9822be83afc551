"""Times the papers' steps on an accelerator, in each precision and length of dispatch.

python -m benchmarks.tuning
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from benchmarks.cases import CASES, Case, seconds
from benchmarks.phases import Workload

CHOICES = (("bfloat16", 10), ("bfloat16", 1), ("float32", 10))
ROUNDS = 5


def step_seconds(case: Case, phase: Workload, step: Any) -> float:
    """Returns the median time of one step."""
    phase.run(step, case.steps_at_once)
    rounds = (seconds(lambda: phase.run(step, case.steps_at_once)) for _ in range(ROUNDS))
    return statistics.median(rounds) / case.steps_at_once


def main() -> None:
    cases = [
        case._replace(precision=precision, steps_per_dispatch=length)
        for case in CASES["cuda"]
        for precision, length in CHOICES
    ]
    phases = [Workload(case, solves=False) for case in cases]
    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(Workload.compile, phases))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for case, phase, step in zip(cases, phases, steps, strict=True):
        print(
            f"{case.method}, {case.precision}, {case.steps_per_dispatch} steps a dispatch: "
            f"{1000 * step_seconds(case, phase, step):.2f} ms a step"
        )


if __name__ == "__main__":
    main()
