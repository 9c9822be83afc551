"""Where our step's time goes on one CPU core: python -m benchmarks.profile."""

import collections
import os
import re
import tempfile
from pathlib import Path

import jax

from benchmarks.cases import CASES, seconds
from benchmarks.phases import Workload
from spma_jax.system.cpu_tuning import dispatch_on_calling_thread, keep_freed_memory

STEPS = 3
# The first pattern that matches an operation's name and its JAX primitive decides.
KINDS = {
    "copies": "concatenate|transpose|copy",
    "convolutions": "conv_general|convolution",
    "matrix products": "dot",
    "the rest": "",
}


def shares(phase: Workload) -> dict[str, float]:
    step = phase.compile()
    primitives = dict(re.findall(r'%(\S+) = .*op_name="[^"]*?([^"/]*)"', step.as_text()))
    phase.run(step)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            total = seconds(lambda: phase.run(step, STEPS))
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        events = [event for plane in planes for line in plane.lines for event in line.events]
        spent: dict[str, float] = collections.defaultdict(float)
        for event in events:
            if "hlo_op" in dict(event.stats):
                text = f"{event.name} {primitives.get(event.name, '')}"
                kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, text))
                spent[kind] += event.duration_ns / 1e9 / total
    return {kind: spent[kind] for kind in KINDS} | {"not attributed": 1 - sum(spent.values())}


def main() -> None:
    keep_freed_memory()
    dispatch_on_calling_thread()
    # On more cores, an operation's event ends once its work is handed to the threads.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    jax.config.update("jax_platforms", "cpu")
    for case in CASES["cpu"]:
        if case.method == "gatf":
            found = ", ".join(
                f"{kind} {share:.0%}" for kind, share in shares(Workload(case)).items()
            )
            print(f"{case.method}, width {case.width}: {found}", flush=True)


if __name__ == "__main__":
    main()
