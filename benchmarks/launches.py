"""Times a command from launch to exit."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a small process stands between them.
_MEASURE = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)"""
_COMMAND = "import sys; from spma_jax.cli import main; sys.exit(main())"


class Launch(NamedTuple):
    seconds: float
    peak_gb: float  # of its largest process
    output: str


def launch(command: list[str], variables: dict[str, str] | None = None) -> Launch:
    started, environment = time.perf_counter(), os.environ | (variables or {})
    measured = [sys.executable, "-I", "-S", "-c", _MEASURE, *command]
    done = subprocess.run(measured, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    output, _, kilobytes = done.stdout.strip().rpartition("\n")
    return Launch(time.perf_counter() - started, int(kilobytes) * 1024 / 1e9, output)


def ours(caches: Path, *words: object) -> Launch:
    """Runs `spma-jax` on the CPU, with its caches in that folder. Downloads stay where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    variables = {"HF_HOME": os.environ.get("HF_HOME", str(usual)), "XDG_CACHE_HOME": str(caches)}
    command = [sys.executable, "-c", _COMMAND, *map(str, words)]
    return launch(command, variables | {"JAX_PLATFORMS": "cpu"})
