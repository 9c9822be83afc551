"""Our side: the library's own step and loop. It also writes the problem that PyTorch is given."""

import dataclasses
import functools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.cases import TIMED_EPOCH, Case, serve
from benchmarks.phases import Workload
from spma_jax.data.dataset import Dataset
from spma_jax.method import ReplayStep
from spma_jax.model.learning.recording import Checkpointing
from spma_jax.system.cpu_tuning import (
    dispatch_on_calling_thread,
    one_blas_thread,
    return_freed_memory,
)
from spma_jax.system.interrupts import Interrupts
from spma_jax.system.trees import named_arrays
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trainer
from spma_jax.training.progress import Progress
from spma_jax.training.step import step_keys


def first_inputs(phase: Workload) -> dict[str, Any]:
    """Returns the examples that the first step draws, as the network sees them."""
    data, positions, constants = phase.task.train, phase.positions, phase.constants
    (view_key, task_key), rows = step_keys(positions.task_seed[0], 0), positions.batch[0]
    batch = {"inputs": jax.jit(Dataset.load)(data, rows, view_key), "labels": data.labels[rows]}
    if stored := constants.replay:
        step = ReplayStep(stored.count, positions.step[0], task_key, task_key, constants.memory)
        draw = phase.learner.method.draw_replay(step)
        assert draw is not None
        # PyTorch's side keeps only the anchors, and so counts among those.
        batch["anchors"] = (draw.rows[:, None] == constants.memory.anchors.rows).argmax(1)
    return batch


def write_problem(phase: Workload, folder: Path) -> None:
    problem = {"start": phase.start, "data": phase.task.train, "batch": first_inputs(phase)}
    problem |= {"old": phase.constants.old_network, "stored": phase.constants.replay}
    arrays: Any = named_arrays(problem)
    np.savez(folder / "problem.npz", **arrays)
    (folder / "settings.json").write_text(json.dumps(dataclasses.asdict(phase.settings)))


def whole_run(phase: Workload) -> None:
    jax.clear_caches()  # A user's first run compiles, and so must this one.
    with tempfile.TemporaryDirectory() as workdir:
        recorder = functools.partial(
            Checkpointing, Path(workdir), phase.settings, Interrupts(), None
        )
        progress = Progress(phase.task.steps, silent=True)
        Trainer(Devices(1), progress, recorder, len(phase.positions.step)).fit(phase.job)


def main(case: Case, folder: Path) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    dispatch_on_calling_thread()  # as the command does
    phase = Workload(case)
    return_freed_memory()
    started = time.perf_counter()
    step = phase.compile()
    greeting = {"compile": time.perf_counter() - started, "device": jax.devices()[0].device_kind}
    if case.precision == "float32":
        write_problem(phase, folder)
        terms = phase.run(step)
    else:
        with jax.default_matmul_precision("highest"):
            exact = Workload(case._replace(precision="float32", steps_per_dispatch=1))
            write_problem(exact, folder)
            terms = exact.run(exact.compile())
    return_freed_memory()  # as the loop does, after its first step
    load = jax.jit(lambda data, rows: data.load(rows, jax.random.key(0)))
    task, rows = phase.task, phase.positions.batch[0]
    actions = {
        "step": lambda: phase.run(step, case.steps_at_once),
        "refresh": lambda: jax.block_until_ready(phase.job.start_epoch(phase.start, TIMED_EPOCH)),
        "augment": lambda: load(task.train, rows).block_until_ready(),
        "whole_run": lambda: whole_run(phase),
    }
    with one_blas_thread():  # as in the loop
        serve(greeting | {"terms": terms}, actions)
