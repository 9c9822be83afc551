"""Tests and times the library on an accelerator, and writes what it finds to docs/gpu.md.

With --platform=cpu it rehearses the same code at a tiny size, and writes to runs/ instead.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import small_runs

# The quicker part of `make test-gpu`.
DEVICE_TESTS = (
    *("tests/models/test_networks.py", "tests/training/test_dispatch.py"),
    *("tests/maths/test_vectors.py", "tests/maths/test_gatf_vectors.py"),
    *("tests/data/test_trivial_augment.py", "tests/data/test_views.py"),
    "tests/models/test_attention.py",
)
_DESCRIBE = "import jax; print(f'{jax.devices()[0].device_kind}, JAX {jax.__version__}')"
# What an accelerator chooses for itself, on as little work as will run.
_REHEARSAL = {"precision": "bfloat16", "steps_per_dispatch": 2, "model.width": 4, "epochs": 1}
_REHEARSED_RUNS = {
    "spma_og": _REHEARSAL | {"teacher_epochs": 1, "data.train_per_class": 64},
    "gatf": _REHEARSAL | {"num_tasks": 2, "data.train_per_class": 32},
}
_running: set[int] = set()


class Outcome(NamedTuple):
    failure: str  # empty if it passed
    output: str
    seconds: float


def run(command: list[str], deadline: float) -> Outcome:
    started = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        _running.add(process.pid)
        try:
            output, _ = process.communicate(timeout=deadline - started)
            failure = f"Failed with exit code {process.returncode}" if process.returncode else ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the processes that it started
            output, failure = process.communicate()[0], "Stopped at the time limit"
        _running.remove(process.pid)
    print(output, end="", flush=True)
    return Outcome(failure, output.strip(), time.monotonic() - started)


def stop(*_: object) -> None:
    """Ctrl-C does not reach the parts, whose process groups are their own."""
    for group in list(_running):
        os.killpg(group, signal.SIGKILL)
    os._exit(130)


def section(title: str, outcome: Outcome, found: str) -> str:
    verdict = f"{outcome.failure or 'Finished'} after {outcome.seconds:.0f} s."
    return f"## {title}\n\n{verdict}\n\n```text\n{found}\n```\n"


def check(arguments: argparse.Namespace, folder: Path) -> list[tuple[str, Outcome, str]]:
    """Each part's title, outcome and findings."""
    deadline, rehearses = time.monotonic() + 60 * arguments.minutes, arguments.platform == "cpu"
    # Compiling is most of their time, so these run side by side. A TPU takes only one process.
    processes = 1 if arguments.platform == "tpu" else min(len(DEVICE_TESTS), os.cpu_count() or 1)
    workers = f"--numprocesses={processes if processes > 1 else 0}"
    commands = {"tests": [sys.executable, "-m", "pytest", "-q", workers, *DEVICE_TESTS]}
    for method in small_runs.PAPERS:
        source = small_runs.source_of(method, arguments.sources)
        fields = _REHEARSED_RUNS[method] if rehearses else {}
        commands[method] = small_runs.train_command(method, source, folder / method, **fields)
    with ThreadPoolExecutor(processes) as pool:
        tests, *runs = pool.map(lambda command: run(command, deadline), commands.values())
    parts = [("Device tests", tests, tests.output.rpartition("\n")[2])]
    for (method, paper), outcome in zip(small_runs.PAPERS.items(), runs, strict=True):
        found = outcome.output
        if not outcome.failure:
            result = small_runs.first_run(folder / method)
            found = f"{result['precision']}: {small_runs.described(method, result['metrics'])}"
        parts.append((f"`{method}` on `{paper.config}`, one seed", outcome, found))
    vit = run([sys.executable, "-m", "benchmarks.vit_phases", *["--tiny"] * rehearses], deadline)
    parts.append(("A vision transformer", vit, vit.output))
    if arguments.platform != "tpu":  # The comparison is with PyTorch, on the same device.
        cases = "rehearsal" if rehearses else arguments.platform
        options = [f"--platform={cases}", f"--torch={arguments.torch}"]
        bench = run([sys.executable, "-m", "benchmarks", *options], deadline)
        parts.append(("Against PyTorch", bench, bench.output))
    return parts


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--platform", choices=("cuda", "tpu", "cpu"), default="cuda")
    parser.add_argument("--torch", default=sys.executable, help="an interpreter with PyTorch")
    parser.add_argument("--minutes", type=float, default=9.5, help="then it stops, and reports")
    parser.add_argument("--output", type=Path, help="in place of docs/gpu.md")
    small_runs.add_sources(parser, ("tfds:cifar10", "tfds:cifar100"))
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, stop)
    # Several processes share the device, and JAX would give most of its memory to the first.
    os.environ |= {"JAX_PLATFORMS": arguments.platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    device = run([sys.executable, "-c", _DESCRIBE], time.monotonic() + 120)
    if device.failure:
        sys.exit(f"JAX cannot use {arguments.platform}. docs/running.md says what to install.")
    with tempfile.TemporaryDirectory() as folder:
        parts = check(arguments, Path(folder))
    usual = "runs/gpu_rehearsal.md" if arguments.platform == "cpu" else "docs/gpu.md"
    output = arguments.output or Path(usual)
    output.parent.mkdir(parents=True, exist_ok=True)
    title = f"# Measured on {device.output}\n\nWritten by `make gpu-check`.\n"
    output.write_text("\n".join([title, *(section(*part) for part in parts)]))
    print(f"wrote {output}")
    sys.exit(any(outcome.failure for _, outcome, _ in parts))


if __name__ == "__main__":
    main()
