"""Sets the classifier of texts beside its peers, and measures what only it can do."""

import argparse
import functools
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import spma_jax
from benchmarks.intents import ENCODER, Intents, Texts, measured, texts_a_second
from benchmarks.launches import launch
from spma_jax.methods import Lda, RandomRidge
from spma_jax.model.labelled import Labelled
from spma_jax.model.review import Review

_SETS = ("banking77", "clinc150")
_PEERS = {
    "logistic": "Logistic regression, refitted",
    "sgd": "`SGDClassifier.partial_fit`",
    "adaptive": "adaptive-classifier",
    "setfit": "SetFit",
}
_SLOW_PEERS = ("setfit",)  # They run on ten examples a class alone.
_ENCODERS = {ENCODER: "", "intfloat/e5-small-v2": "query: "}
_CORRECTIONS, _SWAPPED_SHARE = 20, 0.03


class Ours:
    def __init__(self, method: spma_jax.Method) -> None:
        self.method, self.models = method, list[spma_jax.Model]()

    def learn(self, task: Texts) -> None:
        first = functools.partial(spma_jax.fit, self.method)
        self.models = [(self.models[0].update if self.models else first)(*task)]

    def classify(self, texts: list[str]) -> tuple[list[str], np.ndarray]:
        answer = self.models[0].classify(texts)
        return answer.labels.tolist(), answer.familiarity

    def query(self, text: str) -> object:
        answer = self.models[0].classify([text])
        return answer.probabilities, answer.is_known

    def stored_bytes(self) -> int:
        arrays = self.models[0]._loaded.file.arrays.items()
        encoder = sum(array.nbytes for name, array in arrays if name.startswith("batch_stats."))
        with tempfile.TemporaryDirectory() as folder:
            self.models[0].save(Path(folder, "model"))
            return sum(path.stat().st_size for path in Path(folder).iterdir()) - encoder


def peers(flags: argparse.Namespace) -> None:
    print(
        "| Set | Examples a class | Classifier | Accuracy | Rejected | Update, s | Query, ms | MB |"
    )
    for name, shots in ((name, shots) for shots in (0, 10) for name in _SETS):
        data, case = Intents.read(flags.data, name), f"{name} | {shots or 'all'}"
        for title, method in (("`random_ridge`", RandomRidge()), ("`lda`", Lda())):
            _show(f"{case} | {title}", measured(Ours(method), data, data.tasks(shots)))
        for peer, title in _PEERS.items():
            if peer not in flags.without and (shots or peer not in _SLOW_PEERS):
                _show(f"{case} | {title}", _peer(flags, name, peer, shots))


def _show(title: str, found: dict[str, float]) -> None:
    costs = f"{found['update']:.1f} | {1e3 * found['query']:.1f} | {found['bytes'] / 1e6:.1f}"
    print(f"| {title} | {found['accuracy']:.3f} | {found['rejected']:.2f} | {costs} |", flush=True)


def encoders(flags: argparse.Namespace) -> None:
    texts = Intents.read(flags.data, "banking77").test.texts[::2]
    for name, prefix in _ENCODERS.items():
        model = spma_jax.fit(Lda(), texts[:2], [0, 1], backbone=name)
        with tempfile.TemporaryDirectory() as folder:
            given = json.dumps([name, prefix, output := f"{folder}/features.npy"])
            theirs, expected = _peer(flags, "banking77", "encoder", given), np.load(output)
        gap = abs(model.embed(texts[:200], [0] * 200)["features"] - expected).max()
        own = texts_a_second(model.classify, texts)
        print(f"{name}: {own:.0f} texts a second against {theirs:.0f}, and {gap:.0e} apart at most")


def few_examples(flags: argparse.Namespace) -> None:
    """Each figure is the mean over five draws of the examples, or is of all of them."""
    print("| Set | Head | 1 | 2 | 5 | 10 | 20 | All |")
    for name in (*_SETS, "hwu64"):
        data = Intents.read(flags.data, name)
        (x, y), (queries, answers) = _features(data.train), _features(data.test)
        for method in (RandomRidge(), Lda()):
            means = []
            for shots in (1, 2, 5, 10, 20, 0):
                draws = (data.rows(shots, seed) for seed in range(5 if shots else 1))
                config = {"calibrate": False, "data.standardize": "never"}
                models = (spma_jax.fit(method, x[rows], y[rows], config=config) for rows in draws)
                means.append(np.mean([m.classify(queries).labels == answers for m in models]))
            print(
                f"| {name} | {method} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True
            )


def upkeep(flags: argparse.Namespace) -> None:
    """Corrects mistakes, looks for swapped labels, and rejects at the model's own threshold."""
    for name in _SETS:
        data, rng = Intents.read(flags.data, name), np.random.RandomState(0)
        (x, y), (queries, answers) = _features(data.train), _features(data.test)
        others = _features(Texts(data.out_of_scope, ["none"] * len(data.out_of_scope)))[0]
        for method in (RandomRidge(), Lda()):
            model = spma_jax.fit(method, x, y)
            is_right = model.classify(queries).labels == answers
            wrong = rng.permutation(np.flatnonzero(~is_right))[:_CORRECTIONS]
            corrected = model.correct(queries[wrong], answers[wrong])
            rest = [
                np.delete(a, wrong).mean()
                for a in (is_right, corrected.classify(queries).labels == answers)
            ]
            kept, rejected = model.is_known(queries).mean(), 1 - model.is_known(others).mean()
            print(
                f"{name}, {method}: {len(wrong) - len(corrected.uncorrected)} of {len(wrong)} "
                f"corrections hold; the rest go from {rest[0]:.3f} to {rest[1]:.3f}. Of swapped "
                f"labels it lists {_swaps_listed(model, x, y, rng):.2f}. Its threshold keeps "
                f"{kept:.3f} and rejects {rejected:.2f}, and its calibration error is "
                f"{model.evaluate(queries, answers)['calibration_error']:.3f}",
                flush=True,
            )


def _swaps_listed(
    model: spma_jax.Model, x: np.ndarray, y: np.ndarray, rng: np.random.RandomState
) -> float:
    names, labels = np.unique(y, return_inverse=True)
    swapped = rng.permutation(len(y))[: int(_SWAPPED_SHARE * len(y))]
    labels[swapped] = (labels[swapped] + rng.randint(1, len(names), len(swapped))) % len(names)
    review = Review.of(model._loaded, Labelled.of(x, names[labels]))
    return float(np.isin(swapped, review.suspects).mean())


def _features(data: Texts) -> tuple[np.ndarray, np.ndarray]:
    found = spma_jax.fit(Lda(), ["yes", "no"], [0, 1]).embed(*data)
    return found["features"], found["labels"]


def _peer(flags: argparse.Namespace, name: str, peer: str, argument: object) -> dict[str, float]:
    words = "-m", "benchmarks.text_peers", flags.data, name, peer, argument
    quiet = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(launch([flags.peers, *map(str, words)], quiet).output.splitlines()[-1])


def main() -> None:
    parts = {part.__name__: part for part in (encoders, few_examples, upkeep, peers)}
    parser = argparse.ArgumentParser("python -m benchmarks.texts", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/intents.py")
    parser.add_argument("--peers", default=sys.executable, help="an interpreter that has them")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--without", choices=_PEERS, nargs="*", default=())
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    for name in [flags.only] if flags.only else parts:
        parts[name](flags)


if __name__ == "__main__":
    main()
