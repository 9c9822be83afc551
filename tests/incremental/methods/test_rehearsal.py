"""The methods that store examples: their losses, and their memory through a model's life."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

import spma_jax
from spma_jax import losses
from spma_jax.methods.incremental_spma_og import Charts
from spma_jax.methods.replay import Mixture, herded
from tests import tiny
from tests.incremental.methods import planted
from tests.incremental.methods.planted import OLD, clouds, method, network

REHEARSAL = ("replay", "icarl", "wa", "der_pp", "spma_og")
NOW, BEFORE = network(matrix=np.diag([1.0, 2, 0.5])), network()
NEW, STORED = clouds([[2.0, 0, 0], [-2, 0, 0]], 2, 6), clouds([[0, 1.0, 0], [0, 0, 1]], 0, 4)


def batch(memory, **stored):
    replay = planted.batch(NOW, BEFORE, *STORED, OLD | ~OLD, memory=memory, **stored)
    return planted.batch(NOW, BEFORE, *NEW, memory=memory, replay=replay)


def logits(net, rows):
    return np.asarray(net.logits(net.features(rows)))


def cross_entropies(rows, labels):
    return -log_softmax(logits(NOW, rows), 1)[np.arange(len(rows)), labels]


def test_herding_always_takes_the_row_that_brings_the_mean_nearest():
    rows, picks = np.random.RandomState(0).normal(size=(30, 4)), []
    for _ in range(30):
        rest = [i for i in range(30) if i not in picks]
        gaps = [np.linalg.norm(rows[[*picks, i]].mean(0) - rows.mean(0)) for i in rest]
        picks.append(rest[np.argmin(gaps)])
    assert (herded(rows, 99), herded(rows, 5)) == (picks, picks[:5])


@pytest.mark.parametrize(
    ("name", "weights"), [("replay", (1, 0)), ("icarl", (1, 1)), ("wa", (0.5, 0.5))]
)
def test_the_loss_is_that_of_one_shuffled_set(name, weights):
    rows, labels = map(np.concatenate, zip(NEW, STORED, strict=True))
    old, new = (logits(net, rows)[:, OLD] / 2 for net in (BEFORE, NOW))
    distillation = -np.sum(softmax(old, 1) * log_softmax(new, 1), 1).mean()
    total = sum(method(name).loss(batch(Mixture(stored_share=8 / 20))).values())
    assert_allclose(
        total, np.dot(weights, [cross_entropies(rows, labels).mean(), distillation]), 1e-5
    )


def test_der_pp_matches_the_logits_that_it_stored_on_one_half_and_labels_on_the_other():
    stored = np.where(OLD, logits(BEFORE, STORED[0]), 0)
    terms = method("der_pp").loss(batch({}, stored_logits=stored))
    errors = np.square(logits(NOW, STORED[0]) - stored)[:4, OLD]
    assert_allclose(terms["logit_matching"], 0.3 * errors.mean(), 1e-5)
    assert_allclose(terms["replayed"], 0.5 * cross_entropies(*STORED)[4:].mean(), 1e-5)


def test_spma_og_keeps_the_anchors_as_the_public_loss_does():
    features, old = NOW.features(STORED[0]), BEFORE.features(STORED[0])
    charts = spma_jax.charts.build_chart_memory(old, num_charts=2, rank=1)

    def weighted(epoch):
        terms = method("spma_og").loss(replace(batch(Charts(charts)), epoch=epoch))
        return {name: term[0] * term[1] for name, term in terms.items() if name != "cross_entropy"}

    terms, last = weighted(0), weighted(4)
    outputs = (logits(net, STORED[0])[:, OLD] for net in (NOW, BEFORE))
    retention = sum(terms[name] for name in ("distillation", "geometry", "smoothness", "chart"))
    assert_allclose(retention, losses.retention_loss(features, old, *outputs, charts), 1e-4)
    assert_allclose([last[n] / terms[n] for n in ("anchor", "geometry")], [0.25, 0.1], 1e-5)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    fields = {"methods": ",".join(["finetune", *REHEARSAL]), "memory.size": 18, "epochs": 40}
    fields |= {
        "model.width": 64,
        "presets.der_pp.batch_share": 0.5,
        "presets.der_pp.epoch_share": 1,
    }
    fields |= {"presets.replay.learning_rate": 0.03, "presets.replay.epoch_share": 1}
    spma_jax.run(tiny.digits(fields), folder := tmp_path_factory.mktemp("rehearsal"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", REHEARSAL)
def test_a_few_images_keep_old_classes_through_export_edit_and_update(name, workdir, tmp_path):
    runs = {
        run["method"]: run for run in json.loads((workdir / "results.json").read_text())["runs"]
    }
    assert runs[name]["metrics"]["a_last"] > runs["finetune"]["metrics"]["a_last"] + 0.2
    assert runs[name]["stored_bytes"] > 18 * 64
    model = spma_jax.export(workdir, method=name)
    arrays = model._loaded.file.arrays
    assert np.bincount(arrays["memory.replay.labels"]).tolist() == [3] * 6
    if name == "wa":
        lengths = np.linalg.norm(arrays["memory.head.kernel"][:, 0], axis=0)
        assert_allclose(lengths[4:].mean(), lengths[:4].mean(), 1e-5)
    if name == "icarl":
        own = model.features(arrays["memory.replay.inputs"][arrays["memory.replay.labels"] == 0])
        mean = np.mean(own / np.linalg.norm(own, axis=1, keepdims=True), 0)
        assert_allclose(
            arrays["memory.method.directions"][0], mean / np.linalg.norm(mean), atol=1e-5
        )
    if name == "der_pp":
        known = np.count_nonzero(stored := arrays["memory.replay.logits"], axis=1)
        assert (known == arrays["memory.replay.labels"] // 2 * 2 + 2).all()
        now = model.predict(arrays["memory.replay.inputs"][known == 6])
        assert_allclose(stored[known == 6], now, atol=1e-4)
    images = np.random.RandomState(0).randint(0, 256, (20, 8, 8, 1), np.uint8)
    model.edit(remove=["0"]).update(images, ["noise"] * 20).save(tmp_path / "model")
    updated = spma_jax.load_model(tmp_path / "model")
    assert np.bincount(updated._loaded.file.arrays["memory.replay.labels"]).tolist() == [3] * 6
    assert np.mean(np.argmax(updated.predict(images), 1) == 5) > 0.5
    assert (updated.inspect()["stored_examples"], updated.inspect()["holds_images"]) == (18, False)
