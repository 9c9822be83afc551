"""One method's run through one seed's tasks: it trains, scores and saves each in turn."""

from dataclasses import dataclass
from pathlib import Path

from spma_jax.experiment.protocol import Protocol, Sequence
from spma_jax.experiment.shared_networks import SharedNetworks
from spma_jax.model.learning.calibration import as_json
from spma_jax.model.learning.learner import Trained
from spma_jax.model.learning.state import State
from spma_jax.networks.frozen import with_frozen
from spma_jax.storage import checkpoints
from spma_jax.storage.records import Json
from spma_jax.system.interrupts import Interrupts
from spma_jax.training.loop import Trainer
from spma_jax.training.task import Task


@dataclass(frozen=True)
class Run:
    protocol: Protocol
    sequence: Sequence
    workdir: Path
    sharing: SharedNetworks

    def steps(self) -> dict[str, int]:
        """Returns the steps that it trains, by each task's folder."""
        sequence = self.sequence
        return {
            sequence.place(index)[0]: sequence.learner.steps(sequence.task(index), index == 0)
            for index in range(1 if self.sharing.follows else sequence.count)
        }

    @property
    def first_folder(self) -> str:
        """That of its first task, which other methods may share."""
        return self.sequence.place(0)[0]

    def train_shared(self, trainer: Trainer) -> None:
        """Writes all that it shares with the runs of the same `first_folder`."""
        first, sequence = self.train_first(trainer), self.sequence
        if self.protocol.shared_models(self.workdir, sequence.seed, sequence.learner.recipe):
            sequence.start(sequence.learner.finish(first, None, sequence.task(0))[0], self.workdir)

    def train_first(self, trainer: Trainer) -> Trained:
        weights = self.protocol.plan.backbone.weights_for(self.sequence.learner.recipe)
        return self.sequence.train_first(trainer, weights)

    def learn(self, trainer: Trainer, interrupts: Interrupts, first: Trained) -> Json:
        """Learns the tasks that remain, and returns the run's entry in results.json."""
        sequence, learner = self.sequence, self.sequence.learner
        state, history = self._resumed(trainer)
        if state is None or self.protocol.first_number == 0:
            after_first, seconds = learner.finish(first, None, sequence.task(0))
            sequence.start(after_first, self.workdir)
        for index in range(sequence.count):
            if index >= len(history):
                before, task = state, sequence.task(index) if index else None
                if before is None or task is None:
                    state = after_first
                else:
                    trained = self._train(trainer, interrupts, index, before, task)
                    state, seconds = learner.finish(trained, before, task)
                history.append(sequence.score(index, before, state) | {"seconds": seconds})
                self._save(interrupts, index, state, history)
            elif index:
                self._skip(trainer, index)
            # A launch that resumes without `keep_tasks` leaves what an earlier one has kept.
            kept = checkpoints.task_folder(self._folder, index + self.protocol.first_number)
            if 0 < index < sequence.count - 1 and not checkpoints.exists(kept):
                checkpoints.delete(self.workdir / "checkpoints" / sequence.place(index)[0])
        assert state is not None
        return sequence.summary(history, state, self.workdir)

    def has_models(self) -> bool:
        """Returns True if a finished run can be exported. If not, `learn` rebuilds what is lost."""
        recipe, count = self.sequence.learner.recipe, self.sequence.count
        earlier = range(1, count) if recipe.settings.keep_tasks else ()
        if any(checkpoints.is_lost(checkpoints.task_folder(self._folder, n)) for n in earlier):
            checkpoints.delete(self._folder)  # Only learning the tasks again passes that model.
            return False
        shared = self.protocol.shared_models(self.workdir, self.sequence.seed, recipe)
        saved = checkpoints.latest_intact(self._folder)
        return bool(saved and saved.step in (0, count)) and not any(
            map(checkpoints.is_lost, shared)
        )

    @property
    def _folder(self) -> Path:
        return self.protocol.model_folder(self.workdir, self.sequence.seed, self.sequence.name)

    def _resumed(self, trainer: Trainer) -> tuple[State | None, list[Json]]:
        """Returns the last state that was saved, and the records of the tasks up to it."""
        saved, sequence = checkpoints.latest_intact(self._folder), self.sequence
        if not (saved and saved.step):  # Earlier formats kept no records with a shift's model.
            return None, []
        number = saved.step - 1 + self.protocol.first_number
        trainer.progress.say(f"seed {sequence.seed}, {sequence.name}: resuming after task {number}")
        blank = sequence.learner.blank_with(len(saved.arrays.get("memory.replay.labels", ())))
        weights = self.protocol.plan.backbone.weights_for(sequence.learner.recipe)
        stored = saved.as_tree(with_frozen(blank, weights).as_stored())
        return blank.with_stored(stored), saved.notes["history"]

    def _train(
        self, trainer: Trainer, interrupts: Interrupts, index: int, before: State, task: Task
    ) -> Trained:
        folder, title = self.sequence.place(index)
        if trained := self.sharing.load(self.workdir, index, before, folder):
            self._skip(trainer, index)
            return trained
        trained = self.sequence.learner.train_later(trainer, before, task, folder, title)
        with interrupts.deferred():
            self.sharing.save(self.workdir, index, before, folder, trained)
        return trained

    def _skip(self, trainer: Trainer, index: int) -> None:
        """Takes a task that needs no training out of the steps to do, if it was counted there."""
        if not self.sharing.follows:
            trainer.progress.skip(self.sequence.learner.steps(self.sequence.task(index), False))

    def _save(self, interrupts: Interrupts, index: int, state: State, history: list[Json]) -> None:
        sequence, number = self.sequence, index + self.protocol.first_number
        settings, is_last = sequence.learner.recipe.settings, index == sequence.count - 1
        if not number:  # A shift's teacher has a model of its own.
            return
        notes: Json = {}
        if settings.calibrate and (is_last or settings.keep_tasks):
            notes["calibration"] = as_json(sequence.calibration(index, state))
        with interrupts.deferred():
            if settings.keep_tasks and not is_last:
                # With the classes so far, and no room for those to come.
                classes = int(state.seen.sum())
                blank = self.protocol.plan.backbone.learner(sequence.learner.recipe, classes).blank
                kept = state if state.seen.all() else state.resized_like(blank)
                folder = checkpoints.task_folder(self._folder, number)
                learned = sequence.learned(index)
                checkpoints.save(
                    folder, 0, kept.as_stored(), 0, notes | {"classes": classes}, learned
                )
            notes["history"] = history
            record = sequence.learned(index) if is_last else None
            checkpoints.save(self._folder, len(history), state.as_stored(), 0, notes, record)
