"""Times the commands and calls on photos, against a script of transformers and scikit-learn."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import spma_jax
from benchmarks.cases import in_turn
from benchmarks.launches import Launch, launch, ours
from benchmarks.made_up_photos import TWELVE_MEGAPIXELS, write_photos
from spma_jax.model.loaded import Loaded
from spma_jax.storage.model_file import read_model_file

_PHOTOS, _ROUNDS, _SMALL = 72, 3, (640, 480)
_LEAST_COSINE = 0.99
_OFFLINE = {"HF_HUB_OFFLINE": "1"}  # Our first launch has downloaded the weights.
_PEERS = {"the script": (), "the script with draft": ("--draft",)}


def _against(title: str, rounds: list[list[Launch]]) -> None:
    """Prints the medians. Each round has our launch, and then each peer's."""
    sides = list(zip(*rounds, strict=True))
    own, *others = (statistics.median(each.seconds for each in side) for side in sides)
    peers = (
        f"{s:.1f} s by {name}, so {s / own:.2f}" for name, s in zip(_PEERS, others, strict=True)
    )
    memory = f"{sides[0][0].peak_gb:.2f} against {sides[1][0].peak_gb:.2f} GB"
    print(f"{title}: {own:.1f} s against {'; '.join(peers)}. Peak memory {memory}", flush=True)


def commands(folder: Path, torch_python: str) -> Path:
    """Times `train`, `export` and `predict`, and returns the model."""

    def peers(command: str, source: str) -> list[Launch]:
        script = [torch_python, "-m", "benchmarks.torch_photos", command, str(folder / source)]
        pairs = enumerate(_PEERS.values())
        return [
            launch([*script, str(folder / f"peer{n}.npz"), *flags], _OFFLINE) for n, flags in pairs
        ]

    trainings, first_calls, later_calls = [], [], []
    for number in range(_ROUNDS):  # Each starts with no cache of ours.
        caches, run, model = (folder / f"{name}{number}" for name in ("caches", "run", "model"))
        source = f"--config.data.source={folder / 'large'}"
        train = ours(caches, "train", "--config=photos", source, f"--workdir={run}")
        export = ours(caches, "export", run, f"--output={model}")
        both = Launch(train.seconds + export.seconds, max(train.peak_gb, export.peak_gb), "")
        trainings.append([both, *peers("train", "large")])
        first, later = (ours(caches, "predict", model, folder / "one") for _ in range(2))
        theirs = peers("predict", "one")
        first_calls.append([first, *theirs])
        later_calls.append([later, *theirs])
    for number, peer in enumerate(peers("predict", "unseen")):
        _require_same_answers(folder, model, number, peer.output.split())
    _against(f"train and export, {_PHOTOS} photos of 12 MP", trainings)
    _against("predict, one such photo, for the first time", first_calls)
    _against("predict, after that", later_calls)
    return model


def _require_same_answers(folder: Path, path: Path, peer: int, labels: list[str]) -> None:
    model, theirs = spma_jax.load_model(path), np.load(folder / f"peer{peer}.npz")["rows"]
    pixels = np.stack([model.preprocess(each) for each in sorted(folder.glob("large/*/*.jpg"))[:8]])
    own, theirs = (
        a / np.linalg.norm(a, axis=1)[:, None] for a in (model.features(pixels), theirs[:8])
    )
    cosine = float((own * theirs).sum(1).min())
    if (
        cosine < _LEAST_COSINE
        or model.classify(sorted(folder.glob("unseen/*/*"))).labels.tolist() != labels
    ):
        sys.exit(f"the two sides' labels or features differ. The least cosine is {cosine}")
    print(
        f"both sides give {len(labels)} unseen photos the same labels, "
        f"from features whose cosine is {cosine:.4f} or more"
    )


def calls(folder: Path, path: Path) -> None:
    model, extractor = (
        spma_jax.load_model(path),
        Loaded.open(read_model_file(path), None, None).backbone.extractor,
    )
    assert extractor is not None
    weights, structure = jax.tree.flatten(extractor.network)
    network = jax.jit(lambda weights, x: jax.tree.unflatten(structure, weights).features(x))
    for name, source in (("640 x 480", "unseen"), ("12 MP", "one")):
        photo = min(folder.glob(f"{source}/*/*"))
        pixels = jax.device_put(np.float32(model.preprocess(photo)[None] / 255))
        whole, bare = in_turn(
            15,
            lambda photo=photo: model.classify([photo]).probabilities,  # type: ignore[misc]
            lambda pixels=pixels: network(weights, pixels).block_until_ready(),  # type: ignore[misc]
        )
        times = f"{1e3 * whole:.0f} ms against {1e3 * bare:.0f} ms for its bare network"
        print(f"classify, one photo of {name}: {times}, so {whole / bare:.2f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.photos", description=__doc__)
    parser.add_argument("--torch", default=sys.executable, help="an interpreter with PyTorch")
    torch_python = parser.parse_args().torch
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name, "large"), _PHOTOS, TWELVE_MEGAPIXELS, seed=0)
        write_photos(Path(name, "one"), 1, TWELVE_MEGAPIXELS, seed=1)
        write_photos(Path(name, "unseen"), 12, _SMALL, seed=2)
        calls(Path(name), commands(Path(name), torch_python))


if __name__ == "__main__":
    main()
