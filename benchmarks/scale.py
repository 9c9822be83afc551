"""Time and host memory on large fabricated data: python -m benchmarks.scale [NAME...]."""

import logging
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np

import spma_jax
from benchmarks.cases import peak_bytes, seconds
from benchmarks.phases import SHAPE, noise, untrained
from spma_jax.data.dataset import View
from spma_jax.gaussians import fit_gaussians
from spma_jax.model.learning import scoring
from spma_jax.model.learning.learner import Learner
from spma_jax.model.recipes.defaults import defaults
from spma_jax.model.recipes.recipe import resolve
from spma_jax.system.cpu_tuning import dispatch_on_calling_thread, keep_freed_memory
from spma_jax.training.task import Task

_TEST_IMAGES = 10_000
_PAINTED_BYTES = 4096


def whole_run(images: int, classes: int, side: int, folder: Path) -> float:
    """GATF on two tasks of one epoch. A small MLP stands in, so that the rest is what shows."""
    for split, count in (("train", images), ("test", _TEST_IMAGES)):
        np.save(folder / f"y_{split}.npy", np.arange(count) % classes)
        _fabricate(folder / f"x_{split}.npy", (count, side, side, 3))
    config = spma_jax.get_config("cifar100_incremental")
    config.update(methods=("gatf",), seeds=(1,), num_tasks=2, epochs=1, rotation=False)
    config.data.update(source=str(folder), trivial_augment=False, crop_padding=0, flip=False)
    config.model.update(backbone="mlp", width=16)
    return seconds(lambda: spma_jax.run(config, folder / "run"))


def _fabricate(path: Path, shape: tuple[int, ...]) -> None:
    """Black images that begin with noise. The file is sparse, and so needs little disk."""
    offset = np.lib.format.open_memmap(path, "w+", np.uint8, shape).offset
    rng, size = np.random.default_rng(0), int(np.prod(shape[1:]))
    with path.open("r+b") as file:
        for row in range(shape[0]):
            file.seek(offset + row * size)
            file.write(rng.bytes(min(size, _PAINTED_BYTES)))


def evaluation(folder: Path) -> float:
    """The full-width ResNet and 100 class Gaussians score the test images."""
    data, rows = noise(_TEST_IMAGES, View(), 0).on_device(), np.arange(_TEST_IMAGES)
    recipe = resolve(replace(defaults("incremental"), precision="float32"), "gatf")
    learner = Learner.of(recipe, SHAPE, 100)
    features = jax.random.normal(jax.random.key(0), (_TEST_IMAGES, 64))
    state = untrained(learner, Task(data, rows, np.uint32(0))).replace(
        seen=np.ones(100, bool), memory=fit_gaussians(features, rows % 100, num_classes=100)
    )
    return seconds(lambda: scoring.Scorer(learner.traced, state).assess(data))


MEASUREMENTS: dict[str, Callable[[Path], float]] = {
    "cifar100": partial(whole_run, 50_000, 100, 32),
    "ten_times_the_images": partial(whole_run, 500_000, 100, 32),
    "thousand_classes": partial(whole_run, 50_000, 1000, 32),
    "imagenet100": partial(whole_run, 130_000, 100, 224),
    "evaluation": evaluation,
}


def measure(name: str) -> str:
    keep_freed_memory()
    dispatch_on_calling_thread()
    logging.getLogger("absl").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        spent = MEASUREMENTS[name](Path(folder))
    return f"{name}: {spent:.0f} s, {peak_bytes() / 1e9:.1f} GB"


def main() -> None:
    # A process for each, since the peak never falls.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for line in pool.map(measure, sys.argv[1:] or MEASUREMENTS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
