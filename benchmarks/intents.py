"""The intent benchmarks, and the one way in which every classifier of texts is put through them.

The data folder holds Banking77's train.csv and test.csv in banking_data/, CLINC150's
data_full.json, and HWU64/ with train/ and test/. docs/texts.md says where they come from.
"""

import csv
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TASKS, KEPT_SHARE = 10, 0.95


class Texts(NamedTuple):
    texts: list[str]
    labels: list[str]

    def take(self, rows: np.ndarray) -> "Texts":
        return Texts([self.texts[row] for row in rows], [self.labels[row] for row in rows])


class Intents(NamedTuple):
    train: Texts
    test: Texts
    out_of_scope: list[str]  # CLINC150's, for every benchmark

    @classmethod
    def read(cls, folder: Path, name: str) -> "Intents":
        clinc = json.loads((folder / "data_full.json").read_bytes())

        def split(part: str) -> Texts:
            if name == "hwu64":
                files = (folder / "HWU64" / part / file for file in ("seq.in", "label"))
                return Texts(*(file.read_text("utf-8").splitlines() for file in files))
            rows = clinc[part]
            if name == "banking77":
                with open(
                    folder / f"banking_data/{part}.csv", encoding="utf-8", newline=""
                ) as file:
                    rows = list(csv.reader(file))[1:]
            return Texts(*map(list, zip(*rows, strict=True)))

        return cls(split("train"), split("test"), [text for text, _ in clinc["oos_test"]])

    def rows(self, shots: int, seed: int = 0) -> np.ndarray:
        """Returns so many random training rows of each class, or with 0 all."""
        labels, rng = np.array(self.train.labels), np.random.RandomState(seed)
        own = (rng.permutation(np.flatnonzero(labels == name)) for name in np.unique(labels))
        return np.sort(np.concatenate([rows[: shots or None] for rows in own]))

    def tasks(self, shots: int) -> list[Texts]:
        train = self.train.take(self.rows(shots))
        order = np.random.RandomState(1993).permutation(np.unique(train.labels))
        groups = np.array_split(order, TASKS)
        return [train.take(np.flatnonzero(np.isin(train.labels, group))) for group in groups]


class Classifier(Protocol):
    def learn(self, task: Texts) -> None: ...
    def classify(self, texts: list[str]) -> tuple[list[str], np.ndarray]:
        """Returns each text's label, and a value that is low for one out of scope."""

    def query(self, text: str) -> object: ...
    def stored_bytes(self) -> int:
        """Returns the size of all that a later update needs, but for an encoder that stays."""


def measured(classifier: Classifier, data: Intents, tasks: list[Texts]) -> dict[str, float]:
    """An update lasts from a task's raw texts to a first answer. The first task is not timed."""
    updates, queries = [], []
    for task in tasks:
        started = time.perf_counter()
        classifier.learn(task)
        classifier.query(data.test.texts[0])
        updates.append(time.perf_counter() - started)
    for text in 2 * data.test.texts[:: len(data.test.texts) // 100]:
        started = time.perf_counter()
        classifier.query(text)
        queries.append(time.perf_counter() - started)
    labels, known = classifier.classify(data.test.texts)
    unknown = classifier.classify(data.out_of_scope)[1]
    return {
        "accuracy": float(np.mean(np.array(labels) == data.test.labels)),
        "rejected": float(np.mean(unknown < np.quantile(known, 1 - KEPT_SHARE))),
        "update": statistics.fmean(updates[1:] or updates),
        "query": statistics.median(queries[len(queries) // 2 :]),
        "bytes": classifier.stored_bytes(),
    }


def texts_a_second(encode: Callable[[list[str]], object], texts: list[str]) -> float:
    """Returns the rate of a second pass."""
    encode(texts)
    started = time.perf_counter()
    encode(texts)
    return len(texts) / (time.perf_counter() - started)
