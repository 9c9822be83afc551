"""Times a ViT's feature extraction and its LoRA step, on noise and on JAX's default device."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.cases import seconds
from benchmarks.phases import CLASSES, fresh_carry, job_of
from spma_jax.data.dataset import Dataset
from spma_jax.model.learning.learner import Learner
from spma_jax.model.recipes.defaults import defaults, with_values
from spma_jax.model.recipes.recipe import resolve
from spma_jax.networks.frozen import frozen_in, without_frozen
from spma_jax.settings.fields import Values
from spma_jax.settings.run import Settings
from spma_jax.training.devices import Devices, fastest_safe_precision
from spma_jax.training.dispatch import dispatches
from spma_jax.training.extraction import Extractor
from spma_jax.training.step import Objective, compiled_steps
from spma_jax.training.task import Task

SHAPE = (224, 224, 3)
VIT_B = {"backbone": "vit", "width": 768, "heads": 12}
DINOV2_SMALL = {"backbone": "dinov2", "width": 384, "heads": 6, "patch_size": 14}
_TINY = {"backbone": "vit", "width": 16, "heads": 2, "depth": 2, "patch_size": 56}
_ROUNDS = 5


def _settings(model: Values, **fields: object) -> Settings:
    # Only the weights' shapes count here, so their name is never read.
    model = {f"model.{name}": value for name, value in (model | {"pretrained": "noise"}).items()}
    return with_values(defaults("incremental"), model | fields)


def _noise_like(shapes: Any) -> Any:
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: 0.02 * rng.standard_normal(a.shape, np.float32), shapes)


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, *SHAPE), np.uint8)


def extractor(model: Values) -> Extractor:
    found = Extractor(_settings(model | {"trainable": "none"}, precision="float32"), SHAPE, None)
    return found.with_weights(_noise_like(frozen_in(found.network)))


def first_dispatch(
    method: str, model: Values, batch_size: int, precision: str, steps: int
) -> tuple[Objective, tuple[Any, ...]]:
    """Returns a first task's objective, and the arguments of `train_steps`."""
    settings = _settings(model, precision=precision, batch_size=batch_size, epochs=steps)
    learner = Learner.of(resolve(settings, method), SHAPE, CLASSES)
    labels = np.arange(batch_size, dtype=np.int32) % CLASSES
    task = Task(
        Dataset(images(batch_size), labels, 0, learner.view), np.arange(batch_size), np.uint32(0)
    )
    shapes = learner.architecture.shapes
    weights = frozen_in(shapes) or {"params": shapes.params["network"]["backbone"]}
    job = job_of(learner, task, weights=_noise_like(weights))
    carry, positions = fresh_carry(job), next(dispatches(job.task, 0, steps, steps))
    arguments = without_frozen(carry), job.constants(job.start), positions, job.task.train
    return job.objective, jax.device_put((*arguments, frozen_in(carry)))


def _rate(count: int, work: Callable[[], object]) -> str:
    first, *later = (seconds(work) for _ in range(1 + _ROUNDS))
    rate = count / statistics.median(later)
    return f"{rate:,.0f} images a second, after a first call of {first:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vit_phases", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse it on a tiny network")
    small, base, count = (
        (_TINY, _TINY, 8) if parser.parse_args().tiny else (DINOV2_SMALL, VIT_B, 128)
    )
    frozen, photos = extractor(small), images(8 * count)
    rate = _rate(len(photos), lambda: frozen.computed(photos))
    print(f"extraction, width {small['width']}, float32: {rate}")
    precision = fastest_safe_precision()
    objective, (carry, *others) = first_dispatch("gatf_lora", base, count, precision, 1)
    steps = compiled_steps(objective, Devices(1))

    def step() -> None:
        nonlocal carry
        carry, terms = steps(carry, *others)
        if not np.isfinite(terms["gradient_norm"]).all():
            raise FloatingPointError("the LoRA step has no finite gradient")

    print(f"LoRA step, width {base['width']}, {precision}: {_rate(count, step)}")


if __name__ == "__main__":
    main()
