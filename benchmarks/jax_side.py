"""Our side: the library's own step and loop. It also writes the problem that PyTorch is given."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.cases import EPOCHS_PER_REFRESH, TIMED_EPOCH, Case, seconds, serve
from spma_jax.config.loading import get_config, to_settings
from spma_jax.data.dataset import Dataset, View
from spma_jax.methods.anchors import Anchors
from spma_jax.methods.spma import Inheritance, Spma
from spma_jax.methods.strategies import build_strategy
from spma_jax.methods.teacher import Teacher
from spma_jax.models.backbones import ResNet18
from spma_jax.models.classifier import Classifier
from spma_jax.models.embedding import Embedding
from spma_jax.training.devices import Devices
from spma_jax.training.inference import predict_rows
from spma_jax.training.interrupts import Interrupts
from spma_jax.training.loop import Trainer, epoch_batches
from spma_jax.training.method import Method, Task
from spma_jax.training.progress import Progress
from spma_jax.training.step import Carry, Epoch, compiled_step

CLASSES = 10


def noise(count: int, view: View, seed: int) -> Dataset:
    images = np.random.RandomState(seed).randint(0, 256, (count, 32, 32, 3), np.uint8)
    return Dataset(images, np.arange(count, dtype=np.int32) % CLASSES, np.uint32(0), view)


def spma_phase(case: Case, settings: Any) -> tuple[Method, Any, Task]:
    data = noise(case.images, View(shift=settings.shift), 0).on_device()
    task = Task(data, np.arange(case.images), settings.epochs, case.batch_size, np.uint32(1))
    model = Classifier(ResNet18(case.width), settings.model.feature_dim, CLASSES)
    optimiser = model, settings.learning_rate, settings.weight_decay
    teacher = Teacher(*optimiser)
    learner, old = teacher.start_task(None, task), noise(settings.presets.spma_og.replay, View(), 1)
    anchors = Anchors.build(old, predict_rows(teacher, learner, old), settings.anchors, seed=0)
    # Away from the teacher, so that no term is zero when the two sides are compared.
    rng = np.random.RandomState(2)
    outputs = jax.tree.map(
        lambda x: x * np.float32(rng.uniform(0.8, 1.2, x.shape)), anchors.teacher
    )
    method = Spma(
        *optimiser, settings.presets.spma_og, settings.losses, case.anchor_batch_size, task.epochs
    )
    return method, Inheritance(learner, anchors.replace(teacher=outputs)), task


def gatf_phase(case: Case, settings: Any) -> tuple[Method, Any, Task]:
    view = View(None, settings.data.crop_padding, True, True, settings.data.mean, settings.data.std)
    data = noise(case.images, view, 0).on_device()
    rows = np.arange(case.images)
    task = Task(data, rows, settings.epochs, case.batch_size, np.uint32(1), drop_last=True)
    network = Embedding(ResNet18(case.width), settings.model.feature_dim)
    strategy = build_strategy("gatf", settings, network, CLASSES)
    return strategy.later[0].method, strategy.first.start_task(None, task), task


def first_inputs(case: Case, plan: Epoch, data: Dataset) -> dict[str, Any]:
    """The rows that the first step draws, as the network sees them."""
    view_key, task_key = jax.random.split(jax.random.key(plan.task_seed))
    rows = plan.batches[0]
    batch = {
        "inputs": data.load(rows, jax.random.fold_in(view_key, 0)),
        "labels": data.labels[rows],
    }
    if case.anchor_batch_size:
        batch["anchors"], _ = plan.memory.replay.batch(task_key, 0, case.anchor_batch_size)
    return batch


def main(case: Case, folder: Path) -> None:
    config = get_config("cifar100_incremental" if case.method == "gatf" else "cifar10_shift")
    config.epochs = case.epochs or EPOCHS_PER_REFRESH
    if case.method == "gatf":
        config.model.feature_dim = 32  # The anti-collapse term needs more rows than features.
        config.transport.refreshes = config.epochs // EPOCHS_PER_REFRESH
    settings = to_settings(config)
    method, previous, task = (gatf_phase if case.method == "gatf" else spma_phase)(case, settings)
    learner = method.start_task(previous, task)
    if method.acts_before(0, task):
        learner = method.start_epoch(learner, task, 0)
    batches = epoch_batches(task, 0)
    plan = Epoch(learner.memory, batches, np.int32(TIMED_EPOCH), np.int32(0), task.seed)
    plan = jax.device_put(plan)
    batch = jax.jit(first_inputs, static_argnums=0)(case, plan, task.train)
    problem = jax.tree.leaves_with_path({"learner": learner, "data": task.train, "batch": batch})
    arrays: Any = {jax.tree_util.keystr(path, simple=True, separator="."): a for path, a in problem}
    np.savez(folder / "problem.npz", **arrays)
    (folder / "settings.json").write_text(json.dumps(dataclasses.asdict(settings)))

    optimizer = jax.jit(method.optimizer().init)(learner.params)
    start = Carry(learner.params, learner.batch_stats, optimizer, np.int32(0))
    carry = jax.device_put(jax.tree.map(np.array, start))
    terms: dict[str, Any] = {}

    def step() -> None:
        nonlocal carry, terms
        carry = carry._replace(step=jax.device_put(np.int32(0)))
        carry, terms = jax.block_until_ready(compiled_step(method, 1)(carry, plan, task.train))

    def refresh() -> None:
        jax.block_until_ready(method.start_epoch(learner, task, TIMED_EPOCH))

    def whole_run() -> None:
        jax.clear_caches()  # A user's run compiles, and so must this one.
        with tempfile.TemporaryDirectory() as workdir:
            logs = settings.checkpoint_seconds, settings.log_every
            progress = Progress(task.steps, silent=True)
            trainer = Trainer(Path(workdir), Devices(1), progress, Interrupts(), *logs)
            trainer.fit("timed", method, previous, task)

    load = jax.jit(lambda data, rows: data.load(rows, jax.random.key(0)))
    actions = {
        "step": step,
        "refresh": refresh,
        "augment": lambda: load(task.train, batches[0]).block_until_ready(),
        "whole_run": whole_run,
    }
    first_step = seconds(step)
    serve({"first_step": first_step, "terms": jax.tree.map(float, terms)}, actions)
