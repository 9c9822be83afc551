"""Time and memory of the heads on ImageNet's number of rows, from a mapped file. Linux only."""

import functools
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import spma_jax
from benchmarks.cases import seconds
from benchmarks.rows import made_up
from spma_jax import cli
from spma_jax.methods import BY_NAME

_ROWS, _WIDTH, _CLASSES, _PARTS = 1_280_000, 768, 1000, 64


def measure(folder: Path, case: tuple[str, str]) -> str:
    """The memory is the process's own, without the file's pages, which the system may drop."""
    (way, method), sizes = case, [0]

    def watch() -> None:
        while True:
            status = Path("/proc/self/status").read_text()
            sizes.append(int(status.partition("RssAnon:")[2].split()[0]) * 1024)
            time.sleep(0.01)

    def learn() -> None:
        if way == "fit":
            x, y = (np.load(folder / f"{name}_train.npy", mmap_mode="r") for name in "xy")
            spma_jax.fit(BY_NAME["incremental"][method](), x, y)
            return
        flags = f"--config.data.source={folder}", f"--config.methods={method}"
        if cli.main(["train", "--config=rows", *flags, f"--workdir={folder / method}"]):
            raise RuntimeError("the command failed")

    threading.Thread(target=watch, daemon=True).start()
    return f"{way}, {method}: {seconds(learn):.0f} s, {max(sizes) / 1e9:.2f} GB"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, size = Path(name), _ROWS // _PARTS
        x = np.lib.format.open_memmap(folder / "x_train.npy", "w+", np.float32, (_ROWS, _WIDTH))
        for part in range(_PARTS):
            x[part * size : (part + 1) * size], labels = made_up(size, _WIDTH, _CLASSES, part)
        np.save(folder / "y_train.npy", np.tile(labels, _PARTS))
        del x
        cases, context = (
            [("fit", "lda"), ("fit", "ridge"), ("train", "lda")],
            multiprocessing.get_context("spawn"),
        )
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            for line in pool.map(functools.partial(measure, folder), cases):
                print(line, flush=True)


if __name__ == "__main__":
    main()
