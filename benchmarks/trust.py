"""Measures a model's probabilities and its rejection, before and after an update."""

import argparse
import tempfile

import numpy as np
from sklearn.metrics import roc_auc_score

import spma_jax
from spma_jax.experiment.config.loading import override
from spma_jax.model.labelled import Labelled
from spma_jax.model.learning.calibration import required
from spma_jax.model.model import Model


def familiarity(model: Model, source: str, known: bool) -> np.ndarray:
    """Of the source's images that are, or are not, of the model's classes."""
    loaded = model._loaded
    domain = Labelled(source).whole(loaded)
    is_known = np.isin(domain.class_names, model.class_names)[domain.train.labels]
    _, by_class = loaded.scorer.assess(loaded.as_data(domain.train.inputs))
    return by_class.max(1)[is_known == known]


def row(title: str, model: Model, test: str, unknown: list[str]) -> str:
    figures, threshold = model.evaluate(test), required(model._loaded.calibration).threshold()
    known = familiarity(model, test, known=True)
    cells = [figures["accuracy"], figures["calibration_error"], np.mean(known >= threshold)]
    for source in unknown:
        others = familiarity(model, source, known=False)
        truth = np.repeat([1, 0], [len(known), len(others)])
        cells += [roc_auc_score(truth, [*known, *others]), np.mean(others < threshold)]
    return f"| {title} | {len(known)} | {' | '.join(f'{cell:.3f}' for cell in cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trust", description=__doc__)
    parser.add_argument("first", help="a folder to train on")
    parser.add_argument("more", help="a folder for the update")
    parser.add_argument("test", help="a folder with other images of both")
    parser.add_argument("unknown", nargs="*", help="folders of other classes")
    parser.add_argument("--calibrate", help="a folder that calibrates a network after its update")
    parser.add_argument("--config", default="photos")
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("FIELD", "VALUE"))
    arguments = parser.parse_args()
    config = spma_jax.get_config(arguments.config)
    for field, value in [("data.source", arguments.first), *arguments.set]:
        override(config, field, value)
    with tempfile.TemporaryDirectory() as workdir:
        spma_jax.run(config, workdir)
        model = spma_jax.export(workdir)
    names = "".join(f" AUROC, {source} | Rejected |" for source in arguments.unknown)
    print(f"| Model | Images | Accuracy | Calibration error | Known ones kept |{names}")
    updated = model.update(arguments.more)
    if arguments.calibrate:
        updated = updated.calibrate(arguments.calibrate)
    for title, each in (("Before", model), ("After", updated)):
        print(row(title, each, arguments.test, arguments.unknown))


if __name__ == "__main__":
    main()
