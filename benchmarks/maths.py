"""Time and memory of the maths at a transformer's size, on a CPU, beside plain PyTorch."""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.cluster import KMeans

from benchmarks.cases import peak_bytes, seconds
from benchmarks.maths_problems import DIM, PROBLEMS, RANK, report
from spma_jax import charts, gaussians, losses

TOLERANCE = 1e-2  # PyTorch's `cdist` is no more exact than this on tight clusters.


def _gradient_norm(kind: str, given: dict[str, Any]) -> jax.Array:
    unread: Any = jnp.ones(8)
    fields = given["means"], given["bases"], jnp.ones((8, RANK)), *[unread] * 6
    others = given["logits"], given["teacher_logits"], charts.ChartMemory._make(fields)
    loss = getattr(losses, f"{kind}_loss")
    arguments = given["features"], given["teacher"], *(others if kind == "retention" else ())
    return jnp.linalg.norm(jax.grad(loss)(*arguments))


def _program(kind: str, given: dict[str, Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function whose last result both sides must agree on, and its arguments."""
    rows = given["features"]
    if kind == "charts":
        return functools.partial(charts.fit_charts, num_charts=64), (rows, given["labels"])
    if kind not in ("distances", "factored"):
        return functools.partial(_gradient_norm, kind), (given,)
    classes = gaussians.ClassGaussians(given["means"], given["covs"], jnp.ones(1000, int))
    if kind == "distances":
        return lambda *arguments: gaussians.class_distances(*arguments).mean(), (rows, classes)
    factored = gaussians.factor_gaussians(classes)
    return lambda rows, factored: factored.distances(rows).mean(), (rows, factored)


def our_side(title: str) -> None:
    kind, make = PROBLEMS[title]
    function, arguments = jax.block_until_ready(_program(kind, jax.device_put(make())))
    compiled: Any = jax.jit(function).lower(*arguments).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes

    def work() -> float:
        return float(jax.tree.leaves(compiled(*arguments))[-1].ravel()[-1])

    report(work, peak_bytes(), scratch=scratch)


def _ask(python: str, *arguments: str) -> dict[str, float]:
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([python, "-m", *arguments], env=environment))


def compare(title: str, torch_python: str) -> str:
    ours = _ask(sys.executable, "benchmarks.maths", "--serve", title)
    theirs = _ask(torch_python, "benchmarks.torch_maths", title)
    if not math.isclose(ours["check"], theirs["check"], rel_tol=TOLERANCE):
        sys.exit(f"{title} gives {ours['check']}, and in PyTorch {theirs['check']}")
    return (
        f"| {title} | {ours['seconds']:.2f} | {theirs['seconds']:.2f} | "
        f"{ours['scratch'] / 1e9:.2f} | {theirs['bytes'] / 1e9:.2f} |"
    )


def clustering() -> str:
    """On noise, where K-means is slowest to settle."""
    rows = np.random.default_rng(0).standard_normal((30_000, DIM), np.float32)
    found: list[Any] = []
    ours = seconds(lambda: found.append(np.asarray(charts.build_chart_memory(rows).counts)))
    plain = KMeans(8, n_init=10, tol=0, random_state=0)
    theirs = seconds(lambda: plain.fit(rows.astype(np.float64)))
    sizes = "equal" if np.array_equal(found[0], np.bincount(plain.labels_)) else "other"
    return (
        f"`build_chart_memory`: {ours:.1f} s with compiling. scikit-learn's K-means alone takes "
        f"{theirs:.1f} s, and finds clusters of {sizes} sizes."
    )


def storage() -> str:
    def gigabytes(form: str) -> float:
        fit = functools.partial(gaussians.fit_gaussians, num_classes=1000, covariance=form)
        shapes = jax.eval_shape(fit, np.zeros((2, 2048), np.float32), np.arange(2))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes)) / 1e9

    forms = ("full", "shared", "diagonal", "low_rank")
    return "GB for 1,000 classes at d = 2048: " + ", ".join(
        f"{f} {gigabytes(f):.3f}" for f in forms
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.maths", description=__doc__)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--torch", default=sys.executable, help="an interpreter with PyTorch")
    arguments = parser.parse_args()
    if arguments.serve:
        return our_side(arguments.serve)
    print(f"| Work | Seconds | In PyTorch | Scratch GB | PyTorch's further GB |\n{'|---' * 5}|")
    for title in PROBLEMS:
        print(compare(title, arguments.torch), flush=True)
    print(f"\n{clustering()}\n{storage()}")


if __name__ == "__main__":
    main()
