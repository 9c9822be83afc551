"""PyTorch's side, on the problem that our side wrote."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cases import EPOCHS_PER_REFRESH, TIMED_EPOCH, Case, seconds, serve
from benchmarks.torch_data import Images, loader
from benchmarks.torch_methods import Gatf, SpmaOg
from benchmarks.torch_network import Setup, under


def main(case: Case, folder: Path) -> None:
    arrays = dict(np.load(folder / "problem.npz"))
    settings = json.loads((folder / "settings.json").read_text())
    batch = under(arrays, "batch.", case.device)
    images, labels = batch.pop("inputs").permute(0, 3, 1, 2), batch.pop("labels").long()
    is_mixed = case.precision == "bfloat16"
    torch.backends.cudnn.benchmark = True

    def build(layout: torch.memory_format, autocast: bool = False) -> Any:
        kind = Gatf if case.method == "gatf" else SpmaOg
        return kind(arrays, settings, Setup(case.device, layout, autocast))

    def run(method: Any, times: int = case.steps_at_once) -> dict[str, float]:
        for _ in range(times):
            terms = method.step(images, labels, TIMED_EPOCH, **batch)
        torch.get_device_module(case.device).synchronize()
        return {name: term.item() for name, term in terms.items()}

    def fastest_layout(autocast: bool) -> torch.memory_format:
        def trial(layout: torch.memory_format) -> float:
            method = build(layout, autocast)
            return min(seconds(lambda: run(method)) for _ in range(3))

        return min((torch.channels_last, torch.contiguous_format), key=trial)

    eager_layout = layout = fastest_layout(autocast=False)
    (folder / "layout").write_text(str(layout).removeprefix("torch."))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        terms = run(build(layout), times=1)
    if is_mixed:
        layout = fastest_layout(autocast=True)
    method = build(layout, is_mixed)
    if is_mixed:
        method.terms = torch.compile(method.terms)
    run(method)
    data = Images(arrays["data.inputs"], arrays["data.labels"], settings)
    serve(
        {"terms": terms, "layout": str(layout), "version": torch.__version__},
        {
            "step": lambda: run(method),
            "whole_run": lambda: whole_run(case, build(eager_layout), data, folder),
        },
    )


def whole_run(case: Case, method: Any, data: Images, folder: Path) -> None:
    train(method, loader(data, case.batch_size, case.device), case.epochs)
    torch.save(method.network.params, folder / "weights.pt")


def train(
    method: Any, data: Iterable[Any], epochs: int, epochs_per_refresh: int = EPOCHS_PER_REFRESH
) -> None:
    device = method.network.setup.device

    def batches() -> Iterator[list[torch.Tensor]]:
        return ([part.to(device, non_blocking=True) for part in batch] for batch in data)

    if isinstance(method, SpmaOg):
        count = int(method.memory["anchors.count"])
        orders = (torch.randperm(count, device=device) for _ in itertools.count())
        passes = (order.split(method.settings["anchors"]["batch_size"]) for order in orders)
        anchors = itertools.chain.from_iterable(passes)
    for epoch in range(epochs):
        if isinstance(method, Gatf) and epoch % epochs_per_refresh == 0:
            method.refresh((images for images, _ in batches()), is_first=epoch == 0)
        for images, labels in batches():
            replayed = [next(anchors)] if isinstance(method, SpmaOg) else []
            if not method.step(images, labels, epoch, *replayed)["total"].isfinite():
                raise FloatingPointError(f"PyTorch diverged in epoch {epoch}")
