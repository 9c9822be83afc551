"""The SPMA-OG and GATF steps in PyTorch, with the savings that a careful user would make."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div, mse_loss

from benchmarks.torch_network import Network, Setup, under

Arrays = Mapping[str, np.ndarray]


class SpmaOg:
    """The teacher's outputs are stored, and one pass serves the new rows and the anchors."""

    def __init__(self, arrays: Arrays, settings: Any, setup: Setup) -> None:
        self.network, self.settings = Network(arrays, "start.", setup), settings
        self.memory = memory = under(arrays, "start.memory.", setup.device)
        stored, rows = under(arrays, "stored.", setup.device), memory["anchors.rows"].long()
        self.anchor_images = stored["inputs"][rows].permute(0, 3, 1, 2) / 255
        memory["anchors.labels"] = stored["labels"][rows]
        memory["anchors.logits"] = self.network.dense("head", memory["anchors.features"]).detach()
        self.teacher_params = [value.detach().clone() for value in self.network.params.values()]
        self.optimizer = torch.optim.AdamW(
            self.network.params.values(),
            settings["learning_rate"],
            weight_decay=settings["weight_decay"],
            fused=True,
        )

    def step(
        self, images: Tensor, labels: Tensor, epoch: int, anchors: Tensor
    ) -> dict[str, Tensor]:
        terms = self.terms(images, labels, anchors)
        preset, elapsed = self.settings["presets"]["spma_og"], epoch / (self.settings["epochs"] - 1)
        alpha, beta = (1 + (preset[f"final_{name}"] - 1) * elapsed for name in ("alpha", "beta"))
        replay = preset["anchor"] * terms["anchor"]
        terms["total"] = terms["new"] + beta * replay + alpha * terms.pop("retention")
        self.optimizer.zero_grad()
        terms["total"].backward()
        gradients = [value.grad for value in self.network.params.values()]
        terms["gradient_norm"] = torch.nn.utils.get_total_norm(gradients)
        self.optimizer.step()
        return terms

    def terms(self, images: Tensor, labels: Tensor, anchors: Tensor) -> dict[str, Tensor]:
        network, memory, split = self.network, self.memory, len(images)
        options, preset = self.settings["losses"], self.settings["presets"]["spma_og"]
        pooled = network.backbone(torch.cat([images, self.anchor_images[anchors]]))
        features = network.dense("latent", pooled).relu()
        logits = network.dense("head", features)
        z, teacher_z = features[split:], memory["anchors.features"][anchors]
        teacher_logits = memory["anchors.logits"][anchors]
        distances, teacher_distances = _scaled_distances(z), _scaled_distances(teacher_z)
        changes = (distances - teacher_distances).square()
        weights = _neighbour_weights(teacher_distances, options)
        drifts = map(mse_loss, network.params.values(), self.teacher_params)
        terms = {
            "distillation": _kl(
                logits[split:], teacher_logits, options["distillation_temperature"]
            ),
            "geometry": changes.sum() / (len(z) * (len(z) - 1)),
            "smoothness": (weights * changes).sum() / weights.sum(),
            "chart": _kl(-self._scores(z), -self._scores(teacher_z), options["chart_temperature"]),
            "drift": torch.stack(list(drifts)).mean(),
        }
        terms["retention"] = sum(preset[name] * term for name, term in terms.items())
        terms["new"] = cross_entropy(logits[:split], labels)
        terms["anchor"] = cross_entropy(logits[split:], memory["anchors.labels"][anchors].long())
        return terms

    def _scores(self, features: Tensor) -> Tensor:
        means, bases, variances, noise = (
            self.memory[f"charts.{name}"]
            for name in ("means", "bases", "variances", "noise_variances")
        )
        _, dim, rank = bases.shape
        offsets = features[:, None] - means
        along = torch.einsum("nkd,kdr->nkr", offsets, bases)
        off = offsets - torch.einsum("nkr,kdr->nkd", along, bases)
        spread = variances + noise[:, None]
        log_det = spread.log().sum(1) + (dim - rank) * noise.log()
        return ((along.square() / spread).sum(2) + off.square().sum(2) / noise + log_det) / dim


class Gatf:
    def __init__(self, arrays: Arrays, settings: Any, setup: Setup) -> None:
        self.network, self.settings = Network(arrays, "start.", setup), settings
        self.old = Network(arrays, "old.", setup)
        self.anchor = under(arrays, "start.memory.anchor.", setup.device)
        self.optimizer = torch.optim.SGD(
            self.network.params.values(),
            settings["learning_rate"],
            settings["momentum"],
            weight_decay=settings["weight_decay"],
            fused=True,
        )

    @torch.no_grad()
    def start_task(self, previous: Network | None, outputs: int) -> None:
        """Goes on from `previous`, with a new head."""
        params = self.network.params
        for name in ("head.kernel", "head.bias"):
            params[name].data = torch.zeros(*params[name].shape[:-1], outputs).uniform_(-0.18, 0.18)
        if previous:
            self.old = previous
            self.network.stats = {name: value.clone() for name, value in previous.stats.items()}
            for name in params:
                if name.startswith(("backbone.", "projection.")):
                    params[name].copy_(previous.params[name])

    def terms(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            old = embed(self.old, images)
        new = embed(self.network, images, training=True)
        terms = self.new_class_terms(new, labels) | {
            "anchoring": mse_loss(self.network.feature_map("distiller", new), old),
            "calibration": mse_loss(self.adapt(old), new.detach()),
        }
        return terms | {"total": self.weighted(terms)}

    def new_class_terms(self, new: Tensor, labels: Tensor) -> dict[str, Tensor]:
        centred, jitter = new - new.mean(0), 1e-6 * torch.eye(new.shape[1], device=new.device)
        # Unlike `cov` and `cholesky`, these do not wait for the device.
        root, _ = torch.linalg.cholesky_ex(centred.T @ centred / (len(new) - 1) + jitter)
        return {
            "cross_entropy": cross_entropy(self.network.dense("head", new), labels),
            "anti_collapse": -root.diagonal().clamp(max=self.settings["anti_collapse_beta"]).mean(),
        }

    def weighted(self, terms: dict[str, Tensor]) -> Tensor:
        weights = {"cross_entropy": 1, "anti_collapse": self.settings["anti_collapse"]}
        weights |= self.settings["presets"]["gatf"]
        return sum(weights[name] * term for name, term in terms.items())

    def adapt(self, old: Tensor) -> Tensor:
        affine = old @ self.anchor["matrix"] + self.anchor["bias"]
        return affine + self.network.feature_map("residual", old)

    def step(self, images: Tensor, labels: Tensor, epoch: int) -> dict[str, Tensor]:
        terms = self.terms(images, labels)
        return terms | {"gradient_norm": self.descend(terms["total"], epoch)}

    def descend(self, total: Tensor, epoch: int) -> Tensor:
        """Returns the gradient's norm."""
        settings = self.settings
        self.optimizer.zero_grad()
        total.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.network.params.values(), settings["clip_norm"])
        drops = sum(epoch >= int(share * settings["epochs"]) for share in settings["milestones"])
        self.optimizer.param_groups[0]["lr"] = settings["learning_rate"] * 0.1**drops
        self.optimizer.step()
        return norm

    def refresh(self, batches: Iterable[Tensor], is_first: bool) -> None:
        options = self.settings["transport"]
        with torch.no_grad():
            pairs = [(embed(self.old, images), embed(self.network, images)) for images in batches]
        old, new = (torch.cat(side) for side in zip(*pairs, strict=True))
        dim, moments = old.shape[1], torch.cat([old, new], 1).T.cov(correction=0)
        gamma, v = torch.linalg.eigh(moments[:dim, :dim])
        spread, u = torch.linalg.eigh(moments[dim:, dim:])
        matrix = (
            v @ (v.T @ moments[:dim, dim:] @ u / (gamma[:, None] + options["rho"] * spread)) @ u.T
        )
        for name, fresh in (("matrix", matrix), ("bias", new.mean(0) - old.mean(0) @ matrix)):
            self.anchor[name].lerp_(fresh, 1 if is_first else 1 - options["momentum"])


def embed(network: Network, images: Tensor, training: bool = False) -> Tensor:
    return network.dense("projection", network.backbone(images, training))


def _kl(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    student, teacher = ((side / temperature).log_softmax(1) for side in (logits, teacher_logits))
    return temperature**2 * kl_div(student, teacher, reduction="batchmean", log_target=True)


def _scaled_distances(rows: Tensor) -> Tensor:
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
    return distances * (len(rows) * (len(rows) - 1)) / distances.sum()


def _neighbour_weights(distances: Tensor, options: Any) -> Tensor:
    others = distances.clone().fill_diagonal_(torch.inf)
    nearest = others.topk(options["num_neighbors"], largest=False).indices
    linked = torch.zeros_like(distances, dtype=torch.bool).scatter_(1, nearest, True)
    return (linked | linked.T) * (-distances / options["smoothness_temperature"]).exp()
