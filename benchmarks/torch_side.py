"""PyTorch's side, on the problem that our side wrote."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cases import EPOCHS_PER_REFRESH, TIMED_EPOCH, Case, seconds, serve
from benchmarks.torch_data import Images
from benchmarks.torch_methods import Gatf, SpmaOg
from benchmarks.torch_network import under


def main(case: Case, folder: Path) -> None:
    arrays = dict(np.load(folder / "problem.npz"))
    settings = json.loads((folder / "settings.json").read_text())
    batch = under(arrays, "batch.")
    images, labels = batch.pop("inputs").permute(0, 3, 1, 2), batch.pop("labels").long()

    def build(layout: torch.memory_format) -> Any:
        return (Gatf if case.method == "gatf" else SpmaOg)(arrays, settings, layout)

    def step(method: Any) -> Any:
        return method.step(images, labels, TIMED_EPOCH, **batch)

    def trial(layout: torch.memory_format) -> float:
        method = build(layout)
        return min(seconds(lambda: step(method)) for _ in range(3))

    layout = min((torch.channels_last, torch.contiguous_format), key=trial)
    method = build(layout)
    terms = {name: term.item() for name, term in step(method).items()}
    data = Images(arrays["data.inputs"], arrays["data.labels"], settings)
    serve(
        {"terms": terms, "layout": str(layout), "version": torch.__version__},
        {
            "step": lambda: step(method),
            "whole_run": lambda: whole_run(case, build(layout), data, folder),
        },
    )


def whole_run(case: Case, method: Any, data: Images, folder: Path) -> None:
    workers = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(
        data, case.batch_size, True, num_workers=workers, drop_last=True, persistent_workers=True
    )
    if isinstance(method, SpmaOg):
        count = int(method.memory["replay.count"])
        passes = (torch.randperm(count).split(case.anchor_batch_size) for _ in itertools.count())
        anchors = itertools.chain.from_iterable(passes)
    for epoch in range(case.epochs):
        if isinstance(method, Gatf) and epoch % EPOCHS_PER_REFRESH == 0:
            method.refresh((images for images, _ in loader), is_first=epoch == 0)
        for images, labels in loader:
            replayed = [next(anchors)] if isinstance(method, SpmaOg) else []
            if not method.step(images, labels, epoch, *replayed)["total"].isfinite():
                raise FloatingPointError(f"PyTorch diverged in epoch {epoch}")
    torch.save(method.network.params, folder / "weights.pt")
