"""Opens the sums of a closed-form head for changes, and makes a model of them again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from spma_jax import heads
from spma_jax.data import learned
from spma_jax.data.arrays import Split
from spma_jax.data.learned import Learned
from spma_jax.method import calls
from spma_jax.model.learning.calibration import Calibration, as_json, joined
from spma_jax.model.loaded import Loaded
from spma_jax.system.environment import versions
from spma_jax.system.errors import UsageError

_ROWS_AT_ONCE = 4096
_UNKNOWN = np.nan  # of a count that an older file did not record


class Ledger(NamedTuple):
    """What a model knows, with an entry for each class or example that can be moved at will."""

    names: tuple[str, ...]
    sums: heads.Sums
    record: Learned | None
    counts: np.ndarray  # of each class's examples
    added_in_update: np.ndarray
    calibration: Calibration | None

    @classmethod
    def of(cls, model: Loaded, action: str) -> "Ledger":
        """Returns that of a model. `action` ends a message, if the model keeps no sums."""
        if not model.learner.keeps_sums:
            raise UsageError(
                f"a model of {model.file.method} with these settings cannot {action}. That needs a "
                "backbone that never trains, and a head that its sums alone decide: random_ridge, "
                "lda, ncm, fecam with vit_form, or ridge or ranpac with penalty_from=sums."
            )
        file, unknown = model.file, [None] * len(model.file.class_names)
        counts, added = (
            np.array(file.notes.get(name, unknown), float)
            for name in ("image_counts", "added_in_update")
        )
        sums = calls.call(model.learner.method, "stored_sums", model.state.memory)
        return cls(file.class_names, sums, file.learned, counts, added, model.calibration)

    def regrouped(self, labels: np.ndarray, names: Sequence[str]) -> "Ledger":
        """Returns it with each class under its index in `names`. One that gets -1 is dropped."""
        is_kept, record = labels >= 0, self.record
        counts = np.bincount(labels[is_kept], self.counts[is_kept], len(names))
        added = np.full(len(names), _UNKNOWN)
        np.fmin.at(added, labels[is_kept], self.added_in_update[is_kept])
        if record:
            record = record._replace(labels=labels[record.labels]).take(is_kept[record.labels])
        calibration = self.calibration
        if calibration and not is_kept.all():
            calibration = calibration.without(is_kept)
        if calibration:
            calibration = replace(calibration, labels=labels[is_kept][calibration.labels])
        sums = heads.regroup(self.sums, labels, len(names))
        return Ledger(tuple(names), sums, record, counts, added, calibration)

    def with_classes(self, names: Sequence[str], update: int) -> "Ledger":
        """Returns it with room for the further classes at the end of `names`."""
        if len(names) == len(self.names):
            return self
        wider = self.regrouped(np.arange(len(self.names)), names)
        wider.added_in_update[len(self.names) :] = update
        return wider

    def without_empty_classes(self) -> "Ledger":
        is_kept = np.where(np.isnan(self.counts), self.sums.counts, self.counts) > 0
        if is_kept.all():
            return self
        if not is_kept.any():
            raise UsageError(
                "that would leave the model with no example at all. Delete the model instead."
            )
        labels = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
        return self.regrouped(labels, np.compress(is_kept, self.names).tolist())

    def adding(self, model: Loaded, examples: Split) -> "Ledger":
        """Returns it with more examples, which are digested and hold the model's features."""
        parts = (self.record, examples) if self.record else (examples,)
        return self._with_sums(model, examples, 1)._replace(record=Learned.of(*parts))

    def removing(self, model: Loaded, is_gone: np.ndarray, examples: Split) -> "Ledger":
        """Returns it without some entries of the record, whose features are among `examples`."""
        assert self.record is not None
        if not is_gone.any():
            return self
        if model.file.notes.get("inexact_sums"):
            raise UsageError(
                "a class was removed from this model by `edit`, which left its spread in the sums, "
                "so no example can be taken out exactly. Go back to the model before that, and "
                "`forget` the class's examples."
            )
        digests, firsts = np.unique(np.asarray(examples.digests), return_index=True)
        gone = self.record.take(is_gone)
        inputs = examples.inputs[firsts[np.searchsorted(digests, gone.digests)]]
        less = self._with_sums(model, Split(inputs, gone.labels, weights=gone.weights), -1)
        return less._replace(record=self.record.take(~is_gone))

    def without_scores_of(self, digests: np.ndarray) -> "Ledger":
        """Returns it without those examples in its calibration."""
        calibration = self.calibration
        return self._replace(calibration=calibration and calibration.without_examples(digests))

    def _with_sums(self, model: Loaded, examples: Split, sign: int) -> "Ledger":
        sums, change = self.sums, heads.add if sign > 0 else heads.remove
        for start in range(0, len(examples.labels), _ROWS_AT_ONCE):
            part = examples.take(slice(start, start + _ROWS_AT_ONCE))
            features = np.asarray(part.inputs, np.float64)
            rows = calls.call(model.learner.method, "summed_rows", model.state.memory, features)
            sums = change(sums, rows, part.labels, weights=part.weights)
        counts = self.counts + sign * np.bincount(examples.labels, minlength=len(self.names))
        return self._replace(sums=sums, counts=counts)

    def solved(self, model: Loaded, **notes: object) -> Loaded:
        """Returns the model with this in place of what it knew. It has no calibration yet."""
        blank = model.backbone.learner(model.learner.recipe, len(self.names)).blank
        state, method = model.state.resized_like(blank), model.learner.method
        memory = calls.call(method, "solved", state.memory, self.sums)
        memory = calls.call(method, "with_sums", memory, self.sums)
        memory = jax.tree.map(lambda like, new: np.asarray(new, like.dtype), blank.memory, memory)
        arrays = state.replace(memory=memory, seen=np.ones(len(self.names), bool)).finite_arrays()
        file, replaced = model.file, (learned.PREFIX, "memory.")
        arrays |= {n: a for n, a in file.arrays.items() if not n.startswith(replaced)}
        spelled = file.notes.get("spellings", {}) | notes.pop("spellings", {})
        notes |= {
            "image_counts": _listed(self.counts),
            "added_in_update": _listed(self.added_in_update),
            "spellings": {name: own for name, own in spelled.items() if name in self.names},
            "versions": versions(),
            "calibration": None,
        }
        arrays |= self.record.as_arrays() if self.record else {}
        file = replace(file, class_names=self.names, arrays=arrays, notes=file.notes | notes)
        return model.with_file(file)


def calibrated_from(new: Loaded, *sources: tuple[Loaded, Ledger]) -> Loaded:
    """Returns the model with the calibrations of its ledgers, each carried from its old model."""

    def drawn(model: Loaded) -> object:
        return calls.call(model.learner.method, "drawn_scores", model.state.memory)

    now = drawn(new)
    parts = [own.calibration.carried(drawn(old), now) for old, own in sources if own.calibration]  # type: ignore[arg-type]
    notes = new.file.notes | {"calibration": as_json(joined(*parts))}
    return new.with_file(replace(new.file, notes=notes))


def _listed(counts: np.ndarray) -> list[int | None]:
    return [None if np.isnan(count) else int(count) for count in counts]
