"""Small labelled rows and networks, for tests of `fit` and `update`."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import nnx

import spma_jax

DIM = 6
QUICK = dict(epochs=4, batch_size=16)


def rows(classes, per_class=24, seed=0, shift=0.0):
    """Well separated classes, whose means are the same for every seed."""
    means = np.random.RandomState(99).normal(0, 3, (10, DIM))
    labels = np.tile(list(classes), per_class)
    noise = np.random.RandomState(seed).normal(size=(len(labels), DIM))
    return (means[labels] + noise + shift).astype(np.float32), labels


def images(classes, per_class=8, seed=0):
    """8x8 images of noise, in which each class has one bright row."""
    labels = np.tile(list(classes), per_class)
    pixels = np.random.RandomState(seed).randint(0, 100, (len(labels), 8, 8, 3))
    pixels[np.arange(len(labels)), labels] += 150
    return pixels.astype(np.uint8), labels


def accuracy(model, classes, **options):
    x, y = rows(classes, seed=1, **options)
    return np.mean(model.classify(x).labels == y)


def two_tasks(method, **options):
    """The model after classes 0 to 2, and then 3 and 4 or, in a shift, the first ones moved."""
    model = spma_jax.fit(method, *rows(range(3)), **(QUICK | options))
    if method.protocol == "shift":
        return model.update(*rows(range(3), seed=2, shift=2.0))
    return model.update(*rows(range(5) if method.revisits_old_tasks else [3, 4]))


class Net(nnx.Module):
    def __init__(self, rngs, inputs=DIM, dropout=0.2):
        self.layers = nnx.List([nnx.Linear(inputs, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)])
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        hidden = self.norm(self.layers[0](x.reshape(x.shape[0], -1)))
        return self.layers[1](self.dropout(jnp.tanh(hidden)))


class LinenNet(nn.Module):
    dropout: float = 0.2

    @nn.compact
    def __call__(self, x, train):
        hidden = nn.Dense(16)(x.reshape(x.shape[0], -1))
        hidden = nn.BatchNorm(use_running_average=not train, momentum=0.5)(hidden)
        return nn.Dense(8)(nn.Dropout(self.dropout, deterministic=not train)(jnp.tanh(hidden)))
