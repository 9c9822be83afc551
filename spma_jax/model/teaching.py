"""Learns one task of a model, and calibrates it. `fit` and `update` are two calls of this."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spma_jax.data.arrays import Domain, Split
from spma_jax.data.dataset import Dataset
from spma_jax.method import Params, calls
from spma_jax.model.learning.calibration import Calibration, as_json, joined
from spma_jax.model.learning.cross_validation import finished_and_calibrated
from spma_jax.model.learning.learner import Learner, Trained
from spma_jax.model.learning.recording import advice_on_memory
from spma_jax.model.learning.scoring import Scorer
from spma_jax.model.learning.state import State
from spma_jax.model.loaded import History, Loaded
from spma_jax.settings.run import Settings
from spma_jax.system import hosts
from spma_jax.system.trees import Arrays
from spma_jax.training.devices import Devices
from spma_jax.training.loop import Trainer
from spma_jax.training.progress import Progress


class Lesson:
    """One task for a learner. `domain` has the learner's classes, and digested training rows."""

    def __init__(self, learner: Learner, domain: Domain, index: int, before: State | None) -> None:
        self.learner, self.domain, self.index, self.before = learner, domain, index, before
        data, rows = Dataset.of(domain.train, learner.view), np.arange(len(domain.train.labels))
        task = learner.task(data, rows, index, learner.recipe.settings.seeds[0])
        self.task = replace(task, digests=domain.train.digests, weights=domain.train.weights)
        self.steps = learner.steps(self.task, is_first=before is None)

    def learn(
        self, trainer: Trainer, weights: Params | None = None, old: Calibration | None = None
    ) -> tuple[Arrays, Calibration | None, History]:
        """Returns the new model's arrays, its calibration as far as that is known, and the terms.

        `weights` are those that a first task starts from, and `old` the last model's calibration.
        """
        learner, before, task = self.learner, self.before, self.task
        trainer, title = replace(trainer, history={}), f"task {self.index + 1}"
        if before is None:
            trained = learner.train_first(trainer, task, weights, "", title)
        else:
            trained = learner.train_later(
                trainer, before, task, f"update/{learner.recipe.name}", title
            )
        state, left_out = self._finished(trained)
        arrays = (
            state if learner.method.needs_examples or before else state.replace(replay=None)
        ).finite_arrays()
        history = {
            phase: {name: np.array([terms[name] for terms in steps]) for name in steps[0]}
            for phase, steps in (trainer.history or {}).items()
        }
        return arrays, self._calibration(state, old, left_out), history

    def _finished(self, trained: Trained) -> tuple[State, Calibration | None]:
        """Returns the new state, and for a closed-form head its scores of left-out examples."""
        if self.learner.keeps_only_sums and self.learner.recipe.settings.calibrate:
            return finished_and_calibrated(self.learner, trained, self.before, self.task)
        return self.learner.finish(trained, self.before, self.task)[0], None

    def _calibration(
        self, state: State, old: Calibration | None, left_out: Calibration | None
    ) -> Calibration | None:
        learner, before, domain, carried = self.learner, self.before, self.domain, None
        if old and before and not self.steps:  # It holds only while the network stays as it is.
            drawn = (calls.call(learner.method, "drawn_scores", s.memory) for s in (before, state))
            carried = old.carried(*drawn)
        if not learner.recipe.settings.calibrate:
            return carried
        test = Dataset.of(domain.test, learner.view).unaugmented()
        rows = np.arange(len(test.labels) if domain.test_origin == "held-out" else 0)
        found = joined(Scorer(learner.traced, state).calibration(test, rows), left_out)
        covers_all = found and found.covers(len(domain.class_names))
        return joined(carried, found) if carried or covers_all or before is None else None


def caught_up(model: Loaded) -> Loaded:
    """Returns the model once it has learned its backlog, all as one task."""
    if not model.backlog:
        return model
    file, examples = model.file, Split.of_all(model.backlog)
    domain = Domain(examples, examples.take(np.arange(0)), file.class_names)
    lesson = Lesson(model.learner, domain, file.notes["tasks"] - 1, model.state)
    with trainer_in_memory(model.settings, 0) as trainer:
        arrays, calibration, _ = lesson.learn(trainer, old=model.calibration)
    notes = file.notes | {"calibration": as_json(calibration)}
    return model.with_file(replace(file, arrays=file.arrays | arrays, notes=notes))


@contextlib.contextmanager
def trainer_in_memory(settings: Settings, steps: int) -> Iterator[Trainer]:
    """Yields a trainer that shows its progress, and writes no file."""
    progress = Progress(steps, silent=not hosts.is_leader())
    with (
        contextlib.closing(progress),
        advice_on_memory("Lower batch_size, or use a smaller network."),
    ):
        yield Trainer(Devices.all(), progress, steps_per_dispatch=settings.steps_per_dispatch)
