"""The peers' side of `benchmarks.texts`. It runs in their environment, and prints JSON."""

import json
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression, SGDClassifier

from benchmarks.intents import ENCODER, Classifier, Intents, Texts, measured, texts_a_second

_SGD_PASSES, _SETFIT_STEPS = 5, 500


class Refitted:
    """Logistic regression on all embeddings so far, each of which is computed once."""

    def __init__(self, inverse_penalty: float) -> None:
        self.encoder, self.rows, self.labels = (
            SentenceTransformer(ENCODER),
            list[Any](),
            list[str](),
        )
        self.head = LogisticRegression(C=inverse_penalty, max_iter=1000)

    def learn(self, task: Texts) -> None:
        self.rows.append(self.encoder.encode(task.texts))
        self.labels += task.labels
        self.head.fit(np.concatenate(self.rows), self.labels)

    def classify(self, texts: list[str]) -> tuple[list[str], np.ndarray]:
        odds = self.head.predict_proba(self.encoder.encode(texts))
        return self.head.classes_[odds.argmax(1)].tolist(), odds.max(1)

    def query(self, text: str) -> object:
        return self.classify([text])

    def stored_bytes(self) -> int:
        return len(pickle.dumps((self.head, self.rows, self.labels)))


class Stepwise(Refitted):
    """`partial_fit` on each task alone. Unlike the others, it is told all classes at the start."""

    def __init__(self, classes: list[str]) -> None:
        super().__init__(1)
        self.head, self.classes = SGDClassifier("log_loss", random_state=0), classes

    def learn(self, task: Texts) -> None:
        rows = self.encoder.encode(task.texts)
        for _ in range(_SGD_PASSES):
            self.head.partial_fit(rows, task.labels, classes=self.classes)


class Adaptive:
    """adaptive-classifier with its defaults, and so with ONNX Runtime."""

    def __init__(self) -> None:
        from adaptive_classifier import AdaptiveClassifier

        self.model = AdaptiveClassifier(ENCODER)
        if not self.model.use_onnx:
            sys.exit("adaptive-classifier could not load ONNX Runtime, and so is not at its best")

    def learn(self, task: Texts) -> None:
        self.model.add_examples(*task)

    def classify(self, texts: list[str]) -> tuple[list[str], np.ndarray]:
        best = [answer[0][0] for answer in self.model.predict_batch(texts, k=5)]
        return best, -np.array([self.model.ood_score(text) for text in texts])

    def query(self, text: str) -> object:
        return self.model.predict(text)

    def stored_bytes(self) -> int:
        return _saved_bytes(lambda folder: self.model.save_pretrained(folder, include_onnx=False))


class SetFit:
    """SetFit takes no new class, so an update trains anew on everything."""

    def learn(self, task: Texts) -> None:
        import setfit
        from datasets import Dataset

        self.model = setfit.SetFitModel.from_pretrained(ENCODER)
        data = Dataset.from_dict({"text": task.texts, "label": task.labels})
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
            options = setfit.TrainingArguments(folder, max_steps=_SETFIT_STEPS, **quiet)
            setfit.Trainer(self.model, options, data).train()

    def classify(self, texts: list[str]) -> tuple[list[str], np.ndarray]:
        odds = self.model.predict_proba(texts, as_numpy=True)
        return self.model.model_head.classes_[odds.argmax(1)].tolist(), odds.max(1)

    def query(self, text: str) -> object:
        return self.classify([text])

    def stored_bytes(self) -> int:
        return _saved_bytes(self.model.save_pretrained)


def _saved_bytes(save: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def inverse_penalty(tasks: list[Texts]) -> float:
    """Returns the C that is best on a fifth of the first three tasks. Choosing it is not timed."""
    texts, labels = (np.concatenate(column) for column in zip(*tasks[:3], strict=True))
    rows, is_held = (
        SentenceTransformer(ENCODER).encode(texts.tolist()),
        np.arange(len(texts)) % 5 == 0,
    )

    def accuracy(value: float) -> float:
        head = LogisticRegression(C=value, max_iter=1000).fit(rows[~is_held], labels[~is_held])
        return float(head.score(rows[is_held], labels[is_held]))

    return max((100, 10, 1000, 1), key=accuracy)


def main(folder: str, name: str, peer: str, argument: str) -> object:
    data = Intents.read(Path(folder), name)
    if peer == "encoder":  # The argument is the model, its prefix, and a file for the features.
        model, prefix, output = json.loads(argument)
        encoder, texts = (
            SentenceTransformer(model),
            [prefix + text for text in data.test.texts[::2]],
        )
        np.save(output, encoder.encode(texts[:200]))
        return texts_a_second(encoder.encode, texts)
    tasks = data.tasks(int(argument))
    if peer == "setfit":
        return measured(SetFit(), data, [data.train.take(data.rows(int(argument)))])
    makers: dict[str, Callable[[], Classifier]] = {
        "logistic": lambda: Refitted(inverse_penalty(tasks)),
        "sgd": lambda: Stepwise(sorted({*data.train.labels})),
        "adaptive": Adaptive,
    }
    return measured(makers[peer](), data, tasks)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
