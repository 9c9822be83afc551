"""Our side: the library's own step and loop. It also writes the problem that PyTorch is given."""

import dataclasses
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
from spma_jax.storage.checkpoints import array_name
from spma_jax.system.cpu_tuning import one_blas_thread, return_freed_memory
from spma_jax.system.interrupts import Interrupts
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Phase, Trainer
from spma_jax.training.progress import Progress
from spma_jax.training.step import Position, step_keys


def first_inputs(case: Case, memory: Any, positions: Position, data: Dataset) -> dict[str, Any]:
    """The rows that the first step draws, as the network sees them."""
    (view_key, task_key), rows = step_keys(positions.task_seed[0], 0), positions.batch[0]
    batch = {"inputs": data.load(rows, view_key), "labels": data.labels[rows]}
    if case.anchor_batch_size:
        batch["anchors"], _ = memory.replay.batch(task_key, 0, case.anchor_batch_size)
    return batch


def write_problem(case: Case, phase: Workload, folder: Path) -> None:
    data = phase.task.train
    batch = jax.jit(first_inputs, static_argnums=0)(case, phase.memory, phase.positions, data)
    problem = jax.tree.leaves_with_path({"learner": phase.learner, "data": data, "batch": batch})
    arrays: Any = {array_name(path): a for path, a in problem}
    np.savez(folder / "problem.npz", **arrays)
    (folder / "settings.json").write_text(json.dumps(dataclasses.asdict(phase.settings)))


def whole_run(phase: Workload) -> None:
    jax.clear_caches()  # A user's first run compiles, and so must this one.
    with tempfile.TemporaryDirectory() as workdir:
        settings, length = phase.settings, len(phase.positions.step)
        intervals = settings.checkpoint_seconds, settings.log_every, length
        progress = Progress(phase.task.steps, silent=True)
        trainer = Trainer(Path(workdir), Devices(1), progress, Interrupts(), *intervals)
        trainer.fit(Phase("timed", "timed", phase.method, phase.task), phase.previous)


def main(case: Case, folder: Path) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    phase = Workload(case)
    return_freed_memory()
    started = time.perf_counter()
    step = phase.compile()
    greeting = {"compile": time.perf_counter() - started, "device": jax.devices()[0].device_kind}
    if case.precision == "float32":
        write_problem(case, phase, folder)
        terms = phase.run(step)
    else:
        with jax.default_matmul_precision("highest"):
            exact = Workload(case._replace(precision="float32", steps_per_dispatch=1))
            write_problem(case, exact, folder)
            terms = exact.run(exact.compile())
    return_freed_memory()  # as the loop does, after its first step
    load = jax.jit(lambda data, rows: data.load(rows, jax.random.key(0)))
    task, rows = phase.task, phase.positions.batch[0]
    actions = {
        "step": lambda: phase.run(step, case.steps_at_once),
        "refresh": lambda: jax.block_until_ready(
            phase.method.start_epoch(phase.learner, task, TIMED_EPOCH)
        ),
        "augment": lambda: load(task.train, rows).block_until_ready(),
        "whole_run": lambda: whole_run(phase),
    }
    with one_blas_thread():  # as in the loop
        serve(greeting | {"terms": terms}, actions)
