"""SPMA's formulas in float64 NumPy, with loops and full covariance matrices."""

import itertools

import numpy as np
from scipy.spatial.distance import pdist, squareform
from scipy.special import rel_entr, softmax


class Chart:
    def __init__(self, rows, max_rank, eps=1e-3):
        count, self.dim = rows.shape
        self.mean, self.rank = rows.mean(0), min(max_rank, count - 1, self.dim)
        values, vectors = np.linalg.eigh(np.cov(rows.T) if count > 1 else np.zeros((self.dim,) * 2))
        values, self.basis = values[::-1], vectors[:, ::-1][:, : self.rank]
        rest = values[self.rank : min(count, self.dim)]
        self.noise = max(eps, rest.mean()) if len(rest) else eps
        low_rank = self.basis @ np.diag(values[: self.rank]) @ self.basis.T
        self.covariance = low_rank + self.noise * np.eye(self.dim)
        self.tangents = np.quantile([self.tangent(row) for row in rows], [0.5, 0.95])
        self.normals = np.quantile([self.normal(row) for row in rows], [0.5, 0.95])

    def _length(self, offset):
        return offset @ np.linalg.solve(self.covariance, offset)

    def _along(self, row):
        return self.basis @ self.basis.T @ (row - self.mean)

    def score(self, row):
        return (self._length(row - self.mean) + np.linalg.slogdet(self.covariance)[1]) / self.dim

    def tangent(self, row):
        return self._length(self._along(row)) / max(self.rank, 1)

    def normal(self, row):
        return self._length(row - self.mean - self._along(row)) / self.dim


class Atlas:
    def __init__(self, rows, assignments, rank):
        self.charts = [Chart(rows[assignments == k], rank) for k in np.unique(assignments)]
        self.median, self.limit = np.quantile(self.scores(rows).min(1), [0.5, 0.95])

    def scores(self, rows):
        return np.array([[chart.score(row) for chart in self.charts] for row in rows])


def distillation(logits, teacher_logits, temperature=2.0):
    student, teacher = (softmax(x / temperature, axis=1) for x in (logits, teacher_logits))
    return temperature**2 * rel_entr(teacher, student).sum(1).mean()


def geometry(z, teacher_z):
    student, teacher = pdist(z), pdist(teacher_z)
    return np.mean((student / student.mean() - teacher / teacher.mean()) ** 2)


def smoothness(z, teacher_z, neighbors=6, temperature=1.0):
    student, teacher = (squareform(pdist(x) / pdist(x).mean()) for x in (z, teacher_z))
    nearest = np.argsort(teacher, axis=1)[:, 1 : neighbors + 1]
    pairs = itertools.permutations(range(len(z)), 2)
    links = [(i, j) for i, j in pairs if j in nearest[i] or i in nearest[j]]
    errors = [(student[link] - teacher[link]) ** 2 for link in links]
    return np.average(errors, weights=[np.exp(-teacher[link] / temperature) for link in links])


def chart(z, teacher_z, atlas, temperature=1.5):
    return distillation(-atlas.scores(z), -atlas.scores(teacher_z), temperature)


def continuation(z, atlas):
    def excess(value, quantiles, margin):
        return max(0, value - quantiles[1] - margin * max(quantiles[1] - quantiles[0], 1e-3))

    best = [atlas.charts[k] for k in atlas.scores(z).argmin(1)]
    return np.mean(
        [
            excess(c.normal(row), c.normals, 0.25) + 0.15 * excess(c.tangent(row), c.tangents, 1.75)
            for c, row in zip(best, z, strict=True)
        ]
    )


def support(z, atlas, strict=False):
    x, h = atlas.scores(z).min(1) - atlas.limit, 1.25 * max(atlas.limit - atlas.median, 1e-3)
    gate = 0 if strict else 1 / (1 + np.exp(-(x / h - 0.5) / 0.2))
    return np.mean((1 - gate) * np.maximum(x, 0) + gate * np.maximum(x - h, 0))


def retention(z, teacher_z, atlas):
    return (
        0.9 * distillation(z[:, :4], teacher_z[:, :4])
        + 0.1 * geometry(z, teacher_z)
        + 0.05 * smoothness(z, teacher_z)
        + 0.0875 * chart(z, teacher_z, atlas)
    )


def cka(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    k, m = (centring @ a @ a.T @ centring for a in (x, y))
    return np.sum(k * m) / np.sqrt(np.sum(k * k) * np.sum(m * m))


def correlation(x, y):
    return np.corrcoef(pdist(x), pdist(y))[0, 1]


def inclusion(z, atlas):
    return np.mean(atlas.scores(z).min(1) <= atlas.limit)
