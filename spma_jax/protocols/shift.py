"""The shift protocol: one teacher per seed on the old data, then each method on the new."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spma_jax.config.shift import ShiftSettings
from spma_jax.data.arrays import first_per_class
from spma_jax.errors import DivergedError, UsageError
from spma_jax.methods.anchors import Anchors
from spma_jax.methods.spma import REPLAY_TERMS, Inheritance, Spma
from spma_jax.methods.teacher import Teacher
from spma_jax.models.backbones import build_backbone
from spma_jax.models.classifier import Classifier
from spma_jax.protocols.shift_data import load_shift_data
from spma_jax.protocols.shift_scores import score_student
from spma_jax.training import checkpoints
from spma_jax.training.devices import Devices
from spma_jax.training.inference import predict_rows
from spma_jax.training.loop import Trainer
from spma_jax.training.method import Learner, Task, derive_rng, derive_seed


class ShiftProtocol:
    """Creating one checks the settings and reads the data, but writes nothing."""

    def __init__(self, settings: ShiftSettings, devices: Devices) -> None:
        _check(settings, devices)
        self._settings = settings
        self._data = data = load_shift_data(settings)
        self.fingerprint = data.fingerprint
        self._labels = np.asarray(data.old_train.labels)
        self._held_out_counts = (np.bincount(self._labels) * settings.teacher_holdout).astype(int)
        if settings.teacher_holdout and not self._held_out_counts.any():
            raise UsageError(f"teacher_holdout={settings.teacher_holdout} holds out no image")
        shape = data.old_train.inputs.shape[1:]
        backbone = build_backbone(settings.model, shape, settings.precision)
        self._model = Classifier(backbone, settings.model.feature_dim, len(data.class_names))
        self._teacher = Teacher(self._model, settings.teacher_learning_rate, settings.weight_decay)

    def steps(self, seed: int, methods: Sequence[str]) -> int:
        return self._teacher_task(seed).steps + len(methods) * self._student_task(seed).steps

    def run(self, trainer: Trainer, seed: int, methods: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields each method's entry for results.json as it finishes."""
        data, teacher_task = self._data.seeded(seed), self._teacher_task(seed)
        teacher = trainer.fit(f"seed{seed}/teacher", self._teacher, None, teacher_task)
        anchors = self._anchors(trainer, seed, teacher.learner, teacher_task.rows)
        teacher_on_old_test = predict_rows(self._teacher, teacher.learner, data.old_test)
        inheritance = Inheritance(teacher.learner, anchors)
        for name in methods:
            method = self._student(name)
            student = trainer.fit(
                f"seed{seed}/{name}", method, inheritance, self._student_task(seed)
            )
            # Students differ only in how they train, so all share the teacher's compiled pass.
            predict = functools.partial(
                predict_rows, self._teacher, student.learner.replace(memory=None)
            )
            yield {
                "method": name,
                "metrics": score_student(predict, teacher_on_old_test, anchors, data),
                "seconds": {"teacher": teacher.seconds, "student": student.seconds},
            }

    def _teacher_task(self, seed: int) -> Task:
        settings, data = self._settings, self._data
        held = first_per_class(self._labels, self._held_out_counts, derive_rng(seed, "held out"))
        return Task(
            data.old_train,
            np.setdiff1d(np.arange(len(self._labels)), held),
            settings.teacher_epochs,
            settings.batch_size,
            derive_seed(seed, "teacher"),
            held_out=data.old_train_unaugmented.take(held) if len(held) else None,
        )

    def _student_task(self, seed: int) -> Task:
        """The same for every method, so that a seed pairs their batches."""
        settings, train = self._settings, self._data.seeded(seed).new_train
        rows = np.arange(len(train.labels))
        return Task(train, rows, settings.epochs, settings.batch_size, derive_seed(seed, "student"))

    def _student(self, name: str) -> Spma:
        settings = self._settings
        return Spma(
            self._model,
            settings.learning_rate,
            settings.weight_decay,
            settings.preset(name),
            settings.losses,
            settings.anchors.batch_size,
            settings.epochs,
        )

    def _anchors(self, trainer: Trainer, seed: int, teacher: Learner, rows: np.ndarray) -> Anchors:
        """Built once from the teacher's training `rows`, and stored for the methods to come."""
        settings, source = self._settings.anchors, self._data.old_train_unaugmented
        folder = trainer.checkpoint_folder(f"seed{seed}/anchors")
        if saved := checkpoints.latest(folder):
            return saved.as_tree(Anchors.structure(source.view))
        drawn = first_per_class(self._labels[rows], settings.per_class, derive_rng(seed, "anchors"))
        data = source.take(rows[drawn]).in_memory()
        outputs = predict_rows(self._teacher, teacher, data)
        if not np.isfinite(outputs.features).all():
            raise DivergedError(f"seed{seed}/teacher has non-finite features")
        anchors = Anchors.build(data, outputs, settings, seed)
        checkpoints.save(folder, 0, anchors)
        return anchors


def _check(settings: ShiftSettings, devices: Devices) -> None:
    devices.require_shareable("batch_size", settings.batch_size)
    for name in settings.methods:
        preset = settings.preset(name)
        if preset.replay:
            devices.require_shareable("anchors.batch_size", settings.anchors.batch_size)
        elif weighted := [term for term in REPLAY_TERMS if getattr(preset, term)]:
            raise UsageError(
                f"presets.{name}.{weighted[0]} needs anchors, but presets.{name}.replay is 0"
            )
