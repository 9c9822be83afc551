"""Gaussian classes of feature rows, and closed-form heads that have learned them."""

import numpy as np

import spma_jax

HEADS = ("ncm", "lda", "ridge", "ranpac", "fecam")


def drawn(sizes, seed=0, spread=0.8, dim=32):
    """So many rows of each class. The classes' means are the same for every seed."""
    means = np.random.RandomState(99).normal(0, spread, (50, dim))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    rows = means[labels] + np.random.RandomState(seed).normal(size=(len(labels), dim))
    return rows.astype(np.float32), labels


def saved(path, rows, labels):
    np.savez(path, x_train=rows, y_train=labels)
    return path


def config(source, methods=("lda",)):
    config = spma_jax.get_config("photos")
    config.update(methods=methods, model={"pretrained": ""}, data={"source": str(source)})
    config.presets.ranpac.width = 300
    return config


def trained(folder, rows, labels, methods=("lda",)):
    """Each method's model, by its name. The source is rows.npz, and the workdir is run."""
    spma_jax.run(config(saved(folder / "rows.npz", rows, labels), methods), folder / "run")
    return {method: spma_jax.export(folder / "run", method=method) for method in methods}
