"""The large losses and fits in plain PyTorch, for `python -m benchmarks.maths`."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import peak_bytes
from benchmarks.maths_problems import DIM, PROBLEMS, RANK, report


def scaled_distances(rows: Tensor) -> Tensor:
    matrix = torch.cdist(rows, rows) * (1 - torch.eye(len(rows)))
    return matrix / (matrix.sum() / (len(rows) * (len(rows) - 1)))


def smoothness(errors: Tensor, teacher: Tensor) -> Tensor:
    nearest = teacher.topk(7, largest=False).indices[:, 1:]
    linked = torch.zeros_like(teacher, dtype=torch.bool).scatter_(1, nearest, True)
    weights = (linked | linked.T) * torch.exp(-teacher)
    return (weights * errors).sum() / weights.sum()


def softened_kl(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    student, teacher = ((side / temperature).log_softmax(1) for side in (logits, teacher))
    divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return temperature**2 * divergence


def chart_scores(
    rows: Tensor, mean: Tensor, basis: Tensor, spread: Tensor, noise: Tensor
) -> Tensor:
    offsets = rows - mean
    coordinates = offsets @ basis
    off = (offsets - coordinates @ basis.T).square().sum(1) / noise
    log_det = spread.log().sum() + (DIM - RANK) * noise.log()
    return ((coordinates.square() / spread).sum(1) + off + log_det) / DIM


def loss_and_gradient(kind: str, given: dict[str, Tensor]) -> float:
    features = given["features"].detach().requires_grad_()
    teacher = scaled_distances(given["teacher"])
    errors = (scaled_distances(features) - teacher).square()
    if kind == "smoothness":
        loss = smoothness(errors, teacher)
    else:
        loss = errors.sum() / (len(errors) * (len(errors) - 1))
    if kind == "retention":
        charts = list(zip(given["means"], given["bases"], strict=True))
        variances = torch.full((RANK,), 2.0), torch.tensor(1.0)
        scores = [
            torch.stack([chart_scores(rows, *chart, *variances) for chart in charts], 1)
            for rows in (features, given["teacher"])
        ]
        loss = 0.1 * loss + 0.05 * smoothness(errors, teacher)
        loss += 0.9 * softened_kl(given["logits"], given["teacher_logits"], 2.0)
        loss += 0.0875 * softened_kl(-scores[0], -scores[1], 1.5)
    loss.backward()
    return features.grad.norm().item()


def fit_charts(rows: Tensor, labels: Tensor) -> float:
    best = torch.full((len(rows),), torch.inf)
    for label in labels.unique():
        own = rows[labels == label]
        _, values, directions = torch.linalg.svd(own - own.mean(0), full_matrices=False)
        spectrum = values.square() / (len(own) - 1)
        noise = spectrum[RANK:].mean()
        chart = own.mean(0), directions[:RANK].T, spectrum[:RANK] + noise, noise
        best = best.minimum(torch.cat([chart_scores(part, *chart) for part in rows.split(1024)]))
    return best.quantile(0.95).item()


def cholesky_factors(covariances: Tensor) -> Tensor:
    variances = covariances.diagonal(dim1=1, dim2=2)
    shrunk = covariances + 3 * variances.mean(1)[:, None, None] * torch.eye(DIM)
    spreads = shrunk.diagonal(dim1=1, dim2=2).sqrt()
    return torch.linalg.cholesky(shrunk.div_(spreads[:, :, None]).div_(spreads[:, None, :]))


def class_distances(rows: Tensor, means: Tensor, factors: Tensor) -> float:
    offsets = functional.normalize(rows).T - functional.normalize(means)[:, :, None]
    return (
        torch.linalg.solve_triangular(factors, offsets, upper=False).square().sum(1).mean().item()
    )


def work_of(kind: str, given: dict[str, Tensor]) -> Callable[[], float]:
    rows = given["features"]
    if kind == "charts":
        return lambda: fit_charts(rows, given["labels"])
    if kind == "distances":
        return lambda: class_distances(rows, given["means"], cholesky_factors(given["covs"]))
    if kind == "factored":
        factors = cholesky_factors(given["covs"])
        return lambda: class_distances(rows, given["means"], factors)
    return lambda: loss_and_gradient(kind, given)


if __name__ == "__main__":
    name, make = PROBLEMS[sys.argv[1]]
    tensors = {key: torch.from_numpy(array) for key, array in make().items()}
    resting = peak_bytes()
    report(work_of(name, tensors), resting)
