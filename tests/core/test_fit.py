"""`fit`, `update` and `classify`, as a program calls them."""

import copy
import inspect
import io
import os
import pickle
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from PIL import Image

import spma_jax
from spma_jax import methods
from tests.core.examples import DIM, QUICK, LinenNet, Net, accuracy, images, rows, two_tasks

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def lda():
    return spma_jax.fit(methods.Lda(), *rows(range(3)))


@pytest.fixture(scope="module")
def gatf():
    method, net = methods.Gatf(feature_dim=8, expansion=2, num_samples=200), Net(nnx.Rngs(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_device_count", lambda: 1)
        # Two classes alone would pull BatchNorm's statistics far from the old ones'.
        options = dict(optimizer=optax.adam(0.002), epochs=12, config={"frozen_statistics": True})
        return two_tasks(method, backbone=net, **options)


def test_an_update_adds_classes_and_leaves_the_old_model_usable(lda):
    before = lda.classify(rows(range(3), seed=1)[0]).scores
    new = lda.update(*rows([3, 4]))
    assert new.class_names == tuple("01234") and accuracy(new, range(5)) > 0.95
    np.testing.assert_array_equal(lda.classify(rows(range(3), seed=1)[0]).scores, before)


def test_gatf_keeps_old_classes_on_an_nnx_network(gatf):
    assert accuracy(gatf, range(3)) > 0.8 and accuracy(gatf, [3, 4]) > 0.6
    assert list(gatf.history) == ["task 1", "task 2"]
    terms = gatf.history["task 2"]
    assert {"cross_entropy", "anchoring", "calibration", "total"} <= terms.keys()
    assert {len(values) for values in terms.values()} == {12 * 3}


def test_spma_og_keeps_the_old_conditions_better_than_fine_tuning():
    x, y = rows(range(3))
    kept = {}
    for method in (methods.SpmaOg(replay_batch_size=16), methods.PlainFt()):
        model = spma_jax.fit(method, x, y, optimizer=optax.adam(0.01), **QUICK)
        model = model.update(-x, y, epochs=8)
        assert np.mean(model.classify(-x).labels == y) > 0.9
        kept[type(method)] = accuracy(model, range(3))
    assert kept[methods.SpmaOg] > max(0.9, kept[methods.PlainFt] + 0.2)


def test_plain_fine_tuning_takes_known_classes_in_new_conditions():
    x, y = rows(range(3))
    model = spma_jax.fit(spma_jax.Method(), x, y, optimizer=optax.adam(0.01), **QUICK)
    assert np.mean(model.classify(-x).labels == y) < 0.5
    assert np.mean(model.update(-x, y, epochs=10).classify(-x).labels == y) > 0.9


@pytest.mark.parametrize(
    "names", [[5, 10, -2], ["cat", "dog", "émeu"], ["1", "2", "10"], [2.0, 0.0, 1.0]]
)
def test_labels_come_back_as_the_kind_that_was_given(names, tmp_path):
    x, y = rows(range(3))
    given = np.array(names)[y]
    spma_jax.fit(methods.Ncm(), x, given.tolist()).save(tmp_path / "model")
    labels = spma_jax.load_model(tmp_path / "model").classify(x).labels
    assert labels.dtype.kind == ("U" if isinstance(names[0], str) else "i")
    assert np.mean(labels == given) > 0.95


def test_rows_may_be_jax_arrays_lists_or_mapped_files(lda, tmp_path):
    x, y = rows(range(3))
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for given, config in (
        (jnp.asarray(x), {}),
        (x.tolist(), {}),
        (mapped, {}),
        (mapped, {"data.stream_above_gb": 0}),
    ):
        model = spma_jax.fit(methods.Lda(), given, jnp.asarray(y), config=config)
        np.testing.assert_allclose(model.classify(given).scores, lda.classify(x).scores, 1e-4, 1e-4)


def test_images_may_be_arrays_paths_or_pillow_images_and_touch_no_file(tmp_path, monkeypatch):
    x, y = images(range(3))
    opened, paths = (
        [Image.fromarray(each) for each in x],
        [tmp_path / f"{n}.png" for n in y.cumsum() + np.arange(len(y))],
    )
    for image, path in zip(opened, paths, strict=True):
        image.save(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    net, scores = Net(nnx.Rngs(0), inputs=8 * 8 * 3), []
    for given in (x, opened, paths):
        model = spma_jax.fit(methods.Lda(), given, y, backbone=net).update(*images([3]))
        scores.append(model.classify(given).scores)
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, 1e-5, 1e-5)
    assert set(os.listdir()) == {path.name for path in paths}


def test_floats_reach_a_module_as_they_are():
    x, y = rows(range(3))
    series, net = 100 * x.reshape(-1, 3, 2), Net(nnx.Rngs(0))
    model = spma_jax.fit(methods.Ncm(), series, y, backbone=net)
    net.eval()
    np.testing.assert_allclose(model.features(series), net(series), 1e-4, 1e-4)
    with pytest.raises(ValueError, match="without its batch axis"):
        model.classify(series[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: m.classify(x[0]), "without its batch axis"),
        (lambda m, x, y: m.update(x[0], [7]), "without its batch axis"),
        (lambda m, x, y: m.update(x[:1], 7), "Put one in a list"),
        (lambda m, x, y: m.classify(x[:, :3]), "takes inputs of"),
        (lambda m, x, y: m.classify(x, keep=95), "keep must be"),
        (lambda m, x, y: spma_jax.fit(methods.Lda(), x[0], y[:1]), "without its batch axis"),
        (lambda m, x, y: spma_jax.fit(methods.Lda(), x, y[1:]), "one for each input"),
        (lambda m, x, y: spma_jax.fit(methods.Lda(), x * np.nan, y), "NaN"),
        (lambda m, x, y: spma_jax.fit("lda", x, y), "must be a Method"),
        (lambda m, x, y: spma_jax.fit(methods.Gatf(), x, 0 * y), "only one class"),
        (lambda m, x, y: spma_jax.fit(methods.Gatf(), x, y, optimizer="adam"), "optax"),
        (lambda m, x, y: spma_jax.fit(methods.Gatf(), x, y, backbone=len), "NNX or Linen"),
        (lambda m, x, y: spma_jax.fit(methods.Gatf(), x, y, epochs=0), "at least 1"),
        (lambda m, x, y: spma_jax.fit(methods.Lda(), x, y, config={"num_tasks": 2}), "not read"),
        (lambda m, x, y: spma_jax.fit(methods.Lda(), x, y, config={"momentum": 0.5}), "nothing"),
        (lambda m, x, y: spma_jax.fit(methods.Gatf(), x, y, config={"data.flip": 1}), "uint8"),
        (lambda m, x, y: methods.Gatf(anchring=1), "Did you mean 'Gatf.anchoring'"),
        (lambda m, x, y: methods.Gatf(anchoring=-1), "must be at least 0"),
    ],
)
def test_a_mistake_is_named(lda, call, message):
    with pytest.raises(ValueError, match=message):
        call(lda, *rows(range(3)))


def test_keep_sets_the_share_of_known_examples_that_pass():
    model = spma_jax.fit(methods.Lda(), *rows(range(3), per_class=300))
    known, unknown = rows(range(3), per_class=300, seed=1)[0], rows([7], seed=1)[0]
    for keep in (0.5, 0.8, 0.95):
        assert model.classify(known, keep=keep).is_known.mean() == pytest.approx(keep, abs=0.05)
    assert not model.classify(unknown).is_known.any()
    np.testing.assert_allclose(model.classify(known).probabilities.sum(1), 1)


def test_an_uncalibrated_model_gives_labels_and_says_how_to_calibrate(gatf):
    answer = gatf.classify(rows(range(5), seed=1)[0])
    assert answer.labels.shape == answer.familiarity.shape == (120,)
    for field in ("probabilities", "is_known"):
        with pytest.raises(ValueError, match=r"model\.calibrate\(x, y\)"):
            getattr(answer, field)
    calibrated = gatf.calibrate(*rows(range(5), seed=3))
    assert calibrated.classify(rows([0])[0]).probabilities.shape == (24, 5)


def test_classify_runs_the_network_once():
    passes = []

    class Counted(Net):
        def __call__(self, x):
            jax.debug.callback(lambda: passes.append(1))
            return super().__call__(x)

    model = spma_jax.fit(methods.Lda(), *rows(range(3)), backbone=Counted(nnx.Rngs(0)))
    jax.effects_barrier()
    passes.clear()
    answer = model.classify(rows([0], seed=1)[0])
    assert answer.is_known.any() and answer.probabilities.shape == (24, 3)
    jax.effects_barrier()
    assert len(passes) == 1


def test_a_model_pickles_and_copies_with_its_module_and_optimizer(gatf):
    x, _ = rows(range(5), seed=1)
    for twin in (copy.deepcopy(gatf), pickle.loads(pickle.dumps(gatf))):
        np.testing.assert_array_equal(twin.classify(x).scores, gatf.classify(x).scores)
        assert twin.history.keys() == gatf.history.keys()
    assert accuracy(twin.update(*rows([5, 6])), [5, 6]) > 0.6


def test_a_saved_model_needs_its_module_and_its_optimizer_again(gatf, tmp_path):
    gatf.save(path := tmp_path / "model")
    assert safetensors.numpy.load_file(path)
    with pytest.raises(ValueError, match="backbone="):
        spma_jax.load_model(path)

    class Changed(Net):
        def __call__(self, x):
            return -super().__call__(x)

    with pytest.raises(ValueError, match="computes other features"):
        spma_jax.load_model(path, backbone=Changed(nnx.Rngs(0)))
    loaded, x = spma_jax.load_model(path, backbone=Net(nnx.Rngs(5))), rows(range(5), seed=1)[0]
    np.testing.assert_array_equal(loaded.classify(x).scores, gatf.classify(x).scores)
    with pytest.raises(ValueError, match="optimizer="):
        loaded.update(*rows([5, 6]))


def test_the_callers_module_is_left_as_it_was():
    net = Net(nnx.Rngs(0))
    before = nnx.clone(net)
    two_tasks(spma_jax.Method(), backbone=net)
    assert nnx.graphdef(net) == nnx.graphdef(before) and type(net.norm) is nnx.BatchNorm
    assert jax.tree.all(jax.tree.map(jnp.array_equal, nnx.state(net), nnx.state(before)))


@pytest.mark.parametrize(
    "make", [lambda **o: Net(nnx.Rngs(0), **o), LinenNet], ids=["nnx", "linen"]
)
def test_dropout_and_batch_norm_work_in_training_alone(make, tmp_path):
    x, y = rows(range(3), per_class=5)
    still = dict(optimizer=optax.set_to_zero(), epochs=6, batch_size=16)  # one padded batch
    losses = {}
    for rate in (0.0, 0.5):
        model = spma_jax.fit(spma_jax.Method(), x, y, backbone=make(dropout=rate), **still)
        losses[rate] = model.history["task 1"]["total"]
    assert np.ptp(losses[0.0]) < 1e-5 and np.ptp(losses[0.5]) > 0.01
    np.testing.assert_allclose(model.features(x)[:2], model.features(x[:2]), 1e-5, 1e-6)
    model.save(tmp_path / "model")
    arrays = safetensors.numpy.load_file(tmp_path / "model")
    (mean,) = (array for name, array in arrays.items() if name.endswith(".mean"))
    (kernel,) = (array for array in arrays.values() if array.shape == (DIM, 16))
    # The running mean has come this far from 0, towards that of the rows without their padding.
    np.testing.assert_allclose(mean, (1 - 0.5**6) * (x @ kernel).mean(0), 1e-3, 1e-4)


def test_an_update_takes_the_models_own_arguments_unless_given_others():
    model = spma_jax.fit(spma_jax.Method(), *rows(range(3)), optimizer=optax.set_to_zero(), **QUICK)
    x = rows([3, 4])
    same, other = (
        model.update(*x),
        model.update(*x, optimizer=optax.sgd(0.1), epochs=2, batch_size=8),
    )
    assert [len(each.history["task 2"]["total"]) for each in (same, other)] == [4 * 3, 2 * 6]
    np.testing.assert_array_equal(same.features(x[0]), model.features(x[0]))
    assert not np.allclose(other.features(x[0]), model.features(x[0]))


def test_progress_shows_in_a_terminal_and_not_in_a_file(monkeypatch):
    for is_terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda answer=is_terminal: answer
        spma_jax.fit(spma_jax.Method(), *rows(range(3)), **QUICK)
        assert ("task 1" in stream.getvalue()) == is_terminal


def test_a_methods_settings_are_its_typed_keyword_arguments():
    anchoring = inspect.signature(methods.Gatf).parameters["anchoring"]
    assert (anchoring.annotation, anchoring.default) == (float, 5.0)
    assert repr(methods.Gatf(anchoring=2, rho=0.01)) == "Gatf(anchoring=2.0, rho=0.01)"
    for kind in (kind for each in methods.BY_NAME.values() for kind in each.values()):
        assert f"spma_jax.fit({kind.__name__}(" in kind.__doc__
        assert kind is spma_jax.Method or kind.__name__ in methods.__all__


def test_a_model_outlasts_a_first_use_under_jit():
    model, x = spma_jax.fit(methods.Ncm(), *rows(range(3))), rows([0])[0]
    np.testing.assert_allclose(jax.jit(model.predict)(x), model.predict(x), 1e-5)


def test_labels_keep_their_spelling_through_updates_and_edits():
    (x, y), (more, _) = rows(range(2)), rows([2])
    given = np.array([" <=50K", "e\u0301"])[y]
    model = spma_jax.fit(methods.Ncm(), x, given).update(more, ["new "] * len(more))
    assert (model.classify(x).labels == given).all() and model.classify(more).labels[0] == "new "
    assert model.edit(rename={"new": "other"}).classify(more).labels[0] == "other"
    with pytest.raises(ValueError, match=r'give config={"data.labels": "distinct"}'):
        spma_jax.fit(methods.Ncm(), x, np.array(["a", "A"])[y])


def test_fine_tuning_trains_on_old_examples_that_are_mixed_in():
    old, new = rows(range(2)), rows([2, 3])
    model = spma_jax.fit(
        spma_jax.Method(), *old, optimizer=optax.MultiSteps(optax.sgd(0.1), 2), **QUICK
    )
    both = map(np.concatenate, zip(old, new, strict=True))
    assert len(model.update(*both).history["task 2"]["total"]) == 4 * 6


def test_equal_rows_count_again_if_that_is_asked_for():
    x, y = rows(range(3), per_class=40)
    x = np.column_stack([x[:, :2] > 0, x[:, 2:].round(-1)]).astype(object)
    unscaled = {"data.standardize": "never"}
    first = spma_jax.fit(methods.Ncm(), x[:60], y[:60], config=unscaled)
    both = first.update(x[60:], y[60:], config={"data.group_equal": False})
    whole = spma_jax.fit(methods.Ncm(), x, y, config=unscaled)
    np.testing.assert_allclose(both.classify(x).scores, whole.classify(x).scores, 1e-5, 1e-6)


def test_an_update_changes_a_setting_by_its_keyword(lda):
    changed = lda.update(*rows([3]), config={"shrinkage": 0.9})
    direct = spma_jax.fit(methods.Lda(shrinkage=0.9), *rows(range(3))).update(*rows([3]))
    x = rows(range(4), seed=1)[0]
    np.testing.assert_allclose(changed.classify(x).scores, direct.classify(x).scores, 1e-4, 1e-4)


def test_an_update_to_a_file_is_not_taken_for_one_by_another_optimizer(tmp_path):
    model = spma_jax.fit(spma_jax.Method(), *rows(range(3)), **QUICK)
    for _ in range(2):
        model.update(*rows([3, 4]), optimizer=optax.sgd(0.01), output=tmp_path / "new")
    with pytest.raises(ValueError, match="the optimizer has changed"):
        model.update(*rows([3, 4]), optimizer=optax.sgd(0.02), output=tmp_path / "new")


def test_a_model_with_bfloat16_weights_is_saved_and_opened(tmp_path):
    x, y = np.float32(np.random.RandomState(0).normal(size=(12, 3))), np.arange(12) % 2
    backbone = nn.Dense(4, param_dtype="bfloat16")
    model = spma_jax.fit(spma_jax.methods.Lda(), x, y, backbone=backbone)
    model.save(tmp_path / "model")
    opened = spma_jax.load_model(tmp_path / "model", backbone=backbone)
    np.testing.assert_array_equal(opened.predict(x), model.predict(x))
