"""One seed of a `:small` config in PyTorch, from its first phase to its scores.

It does less than our run: one start of K-means, anchors taken in order, and no log or report.
"""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from benchmarks.torch_data import Images, loader
from benchmarks.torch_methods import Arrays, Gatf, SpmaOg, embed
from benchmarks.torch_network import Network, Setup
from benchmarks.torch_side import train
from spma_jax.system.cpu_tuning import keep_freed_memory

_CHUNK = 128
_TURNS = 4


def shift(method: SpmaOg, data: Arrays, settings: Any, folder: Path) -> dict[str, float]:
    network, batch_size = method.network, settings["batch_size"]

    old, test = (Images(data[f"x_{s}"], data[f"y_{s}"], settings) for s in ("train", "test"))

    def outputs(batch: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        features = network.dense("latent", network.backbone(batch, training)).relu()
        return features, network.dense("head", features)

    rate, decay = settings["teacher_learning_rate"], settings["weight_decay"]
    optimizer = torch.optim.AdamW(network.params.values(), rate, weight_decay=decay, fused=True)
    images, labels = old.plain(), torch.from_numpy(old.labels).long()
    for _ in range(settings["teacher_epochs"]):
        for batch in torch.randperm(len(labels)).split(batch_size):
            optimizer.zero_grad()
            cross_entropy(outputs(images[batch], training=True)[1], labels[batch]).backward()
            optimizer.step()
    torch.save(network.params, folder / "teacher.pt")
    old_test, new_test = test.plain(), test.viewed()
    teacher_features, _ = _in_chunks(outputs, old_test)

    per_class, count = settings["anchors"]["per_class"], int(method.memory["anchors.count"])
    places = [np.flatnonzero(data["y_train"] == label) for label in np.unique(data["y_train"])]
    rows = np.stack([found[:per_class] for found in places], 1).ravel()
    anchors = images[rows]
    features, logits = _in_chunks(outputs, anchors)
    method.anchor_images = anchors[:count]
    method.teacher_params = [value.detach().clone() for value in network.params.values()]
    method.memory |= _charts(features, settings["anchors"]) | {
        "anchors.features": features[:count],
        "anchors.logits": logits[:count],
        "anchors.labels": labels[rows[:count]],
    }
    train(method, loader(old, batch_size, "cpu"), settings["epochs"])
    torch.save(network.params, folder / "student.pt")

    (features, on_old), (_, on_new) = (_in_chunks(outputs, each) for each in (old_test, new_test))
    x, y = (side - side.mean(0) for side in (teacher_features, features))
    return {
        "old_after": _accuracy(on_old, data["y_test"]),
        "new_after": _accuracy(on_new, data["y_test"]),
        "cka": float((x.T @ y).square().sum() / (x.T @ x).norm() / (y.T @ y).norm()),
    }


def _charts(features: Tensor, options: Any) -> dict[str, Tensor]:
    means, rank = features[: options["num_charts"]].clone(), options["chart_rank"]
    for _ in range(20):
        nearest = torch.cdist(features, means).argmin(1)
        means.index_reduce_(0, nearest, features, "mean", include_self=False)
    spreads = [features[nearest == index].T.cov(correction=0) for index in range(len(means))]
    values, vectors = torch.linalg.eigh(torch.stack(spreads).nan_to_num())
    return {
        "charts.means": means,
        "charts.bases": vectors[:, :, -rank:],
        "charts.variances": values[:, -rank:].clamp(min=0),
        "charts.noise_variances": values[:, :-rank].mean(1).clamp(min=1e-3),
    }


def incremental(
    build: Callable[[], Gatf], data: Arrays, settings: Any, folder: Path
) -> dict[str, float]:
    size = settings["data"]["num_classes"] // settings["num_tasks"]
    test = Images(data["x_test"], data["y_test"], settings).plain()
    classes: list[tuple[Tensor, Tensor]] = []
    accuracies, previous = [], None
    for index in range(settings["num_tasks"]):
        rows = np.flatnonzero(data["y_train"] // size == index)
        kept = round(len(rows) * (1 - settings["presets"]["gatf"]["holdout"]))
        rows = np.random.RandomState(index).permutation(rows)[:kept]
        task = data["x_train"][rows], data["y_train"][rows] % size, settings
        method = build()
        network, turns = method.network, 1 if previous else _TURNS
        method.start_task(previous, size * turns)
        batches = loader(Images(*task), settings["batch_size"] // turns, "cpu")
        if previous:
            train(method, batches, settings["epochs"], epochs_per_refresh=1)
            classes = [_pushed(method, *gaussian) for gaussian in classes]
        else:
            _train_first_task(method, batches, size)
        torch.save(network.params, folder / "weights.pt")

        plain = Images(*task).plain()
        features = _features(network, torch.cat([plain, plain.flip(3)]))
        for label in range(size):
            own = features[np.tile(task[1], 2) == label]
            classes.append((own.mean(0), own.T.cov()))
        seen = data["y_test"] < len(classes)
        scores = _scores(_features(network, test[seen]), classes, settings["classifier"])
        accuracies.append(_accuracy(scores, data["y_test"][seen]))
        previous = copy.deepcopy(network)
    return {"a_last": accuracies[-1], "a_inc": float(np.mean(accuracies))}


def _train_first_task(method: Gatf, batches: Any, classes: int) -> None:
    for epoch in range(method.settings["epochs"]):
        for images, labels in batches:
            images = torch.cat([images.rot90(turn, (2, 3)) for turn in range(_TURNS)])
            labels = torch.cat([labels + turn * classes for turn in range(_TURNS)])
            terms = method.new_class_terms(embed(method.network, images, training=True), labels)
            method.descend(method.weighted(terms), epoch)


@torch.no_grad()
def _pushed(method: Gatf, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(covariance)
    noise = torch.randn(method.settings["transport"]["num_samples"], len(mean))
    moved = method.adapt(mean + noise @ (vectors * values.clamp(min=0).sqrt()).T)
    return moved.mean(0), moved.T.cov()


def _scores(features: Tensor, classes: list[tuple[Tensor, Tensor]], options: Any) -> Tensor:
    means, covariances = map(torch.stack, zip(*classes, strict=True))
    variance = covariances.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    shrunk = covariances + options["shrinkage"] * variance * torch.eye(means.shape[1])
    spreads = shrunk.diagonal(dim1=1, dim2=2).sqrt()
    offsets = normalize(features).T - normalize(means)[:, :, None]
    solved = torch.linalg.solve(shrunk / spreads[:, :, None] / spreads[:, None], offsets)
    return -(offsets * solved).sum(1).T


def _features(network: Network, images: Tensor) -> Tensor:
    return _in_chunks(lambda chunk: (embed(network, chunk),), images)[0]


@torch.no_grad()
def _in_chunks(function: Callable[[Tensor], Any], images: Tensor) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*map(function, images.split(_CHUNK)), strict=True)]


def _accuracy(scores: Tensor, labels: np.ndarray) -> float:
    return float(np.mean(scores.argmax(1).numpy() == labels))


def main(folder: Path) -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    arrays, data = (dict(np.load(folder / f"{name}.npz")) for name in ("problem", "small"))
    settings = json.loads((folder / "settings.json").read_text())
    setup = Setup("cpu", getattr(torch, (folder / "layout").read_text()))
    if settings["protocol"] == "shift":
        metrics = shift(SpmaOg(arrays, settings, setup), data, settings, folder)
    else:
        metrics = incremental(lambda: Gatf(arrays, settings, setup), data, settings, folder)
    (folder / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
