"""Scores an incremental run. No score is told which task an image belongs to."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from spma_jax.data.dataset import Dataset
from spma_jax.experiment.incremental import diagnostics, neighborhoods
from spma_jax.experiment.incremental.tasks import TaskSequence
from spma_jax.gaussians import ClassGaussians
from spma_jax.incremental.strategy import Strategy
from spma_jax.incremental.task_training import task_gaussians
from spma_jax.training.inference import blocks_to_score, guesses, map_rows
from spma_jax.training.procedure import Learner


def margins(
    strategy: Strategy, model: Learner, data: Dataset, rows: np.ndarray, classes: int
) -> np.ndarray:
    """Returns each row's score of its own class, minus the best of the others."""
    labels, found = np.asarray(data.labels), []
    for block in (rows[indices] for indices in blocks_to_score(len(rows), classes)):
        scores = map_rows(type(strategy).scores, strategy, model, data, block)
        is_own = labels[block, None] == np.arange(classes)
        found.append(scores[is_own] - np.where(is_own, -np.inf, scores).max(1))
    return np.concatenate(found)


def task_accuracies(
    guessed: np.ndarray, labels: np.ndarray, task_of_class: np.ndarray
) -> dict[str, Any]:
    """The accuracy on all tasks learned so far, and on each of them."""
    correct, tasks = guessed == labels, task_of_class[labels]
    by_task = np.bincount(tasks, correct) / np.bincount(tasks)
    return {"accuracy": float(correct.mean()), "by_task": by_task.tolist()}


def diagnose(
    strategy: Strategy, sequence: TaskSequence, index: int, before: Any, model: Learner
) -> dict[str, Any]:
    """The diagnostics after that task. They read old images, and so must never reach learning."""
    correct: list[bool] = []
    for number in range(index + 1):
        if len(rows := sequence.held_out(number)):
            data = sequence.task(number).train.unaugmented()
            guessed, _ = guesses(strategy, model, data.on_device(), rows)
            correct += list(guessed == data.labels[rows])
    found: dict[str, Any] = {"held_out_accuracy": float(np.mean(correct))} if correct else {}
    if index and strategy.later:
        previous, is_last = (
            sequence.task(index - 1).on_device(),
            index == sequence.task_of_class[-1],
        )
        found |= neighborhoods.diagnose(strategy, previous, before, model, is_last)
    old_tasks = (sequence.task(number).on_device() for number in range(index))
    if isinstance(model.memory, ClassGaussians):
        found |= diagnostics.covariance_health(model.memory)
        network, count = strategy.network, len(model.memory.counts)
        if truths := [task_gaussians(network, model, t, num_classes=count) for t in old_tasks]:
            found |= diagnostics.transport_errors(before.memory, model.memory, truths)
    elif index and strategy.class_means(model) is not None:
        means = []
        for task in old_tasks:
            features, classes = strategy.mean_features(model, task), np.unique(task.labels)
            means.append((classes, np.stack([features[task.labels == k].mean(0) for k in classes])))
        stored = strategy.class_means(before), strategy.class_means(model)
        found |= diagnostics.mean_drift(*stored, means)
    return found


def summarise(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A run's entry in results.json, from the record of each of its tasks."""
    accuracies = [record["accuracy"] for record in history]
    matrix = [record["by_task"] for record in history]
    drops = [
        max(row[task] for row in matrix[task:-1]) - matrix[-1][task]
        for task in range(len(matrix) - 1)
    ]
    metrics = {
        "a_last": accuracies[-1],
        "a_inc": statistics.fmean(accuracies),
        "forgetting": statistics.fmean(drops or [0]),
    }
    found = [record["diagnostics"] for record in history]
    for name in ("drift_before", "drift_after"):
        if found[1:] and all(name in entry for entry in found[1:]):
            metrics[name] = statistics.fmean(entry[name][-1] for entry in found[1:])
    if found[1:] and all("neighbors_kept" in entry for entry in found[1:]):
        metrics["neighbors_kept"] = statistics.fmean(entry["neighbors_kept"] for entry in found[1:])
    return {
        "metrics": metrics,
        "accuracies": accuracies,
        "accuracy_matrix": matrix,
        "diagnostics": found,
        "seconds": {"tasks": [record["seconds"] for record in history]},
    }
