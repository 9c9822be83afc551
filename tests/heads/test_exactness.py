"""Any order, split, merge and forgetting of the examples gives the same model."""

import pickle

import numpy as np
import pytest

import spma_jax
from spma_jax import heads, methods
from tests import rows
from tests.deploy.commands import command

pytestmark = pytest.mark.usefixtures("one_device")

HEADS = {
    "ncm": methods.Ncm(),
    "plain ncm": methods.Ncm(balanced=False),
    "lda": methods.Lda(),
    "ridge": methods.Ridge(),
    "plain ridge": methods.Ridge(balanced=False, penalty=3, penalty_from="holdout"),
    "ranpac": methods.Ranpac(width=100),
    "fecam": methods.Fecam(vit_form=True),
    "random_ridge": methods.RandomRidge(width=150),
}
X, _NUMBERS = rows.drawn([30, 12, 20, 2, 25])
Y, QUERIES = np.array([*"abcde"])[_NUMBERS], rows.drawn([4] * 5, 1)[0]
each_head = pytest.mark.parametrize("method", HEADS.values(), ids=HEADS)


def fit(method, part=slice(None), labels=Y, **options):
    config = {"data.standardize": "never"}
    return spma_jax.fit(method, X[part], labels[part], config=config, **options)


def assert_same(found, expected):
    assert sorted(found.class_names) == list(expected.class_names)
    order = np.argsort(found.class_names)
    ours, theirs = found.classify(QUERIES), expected.classify(QUERIES)
    np.testing.assert_allclose(ours.scores[:, order], theirs.scores, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(ours.familiarity, theirs.familiarity, rtol=1e-3, atol=1e-3)


@each_head
@pytest.mark.parametrize("seed", range(2))
def test_any_history_gives_the_model_of_the_examples_that_are_left(method, seed):
    rng = np.random.RandomState(seed)
    parts = np.split(rng.permutation(len(Y)), np.sort(rng.choice(range(5, 85), 4, replace=False)))
    weights = rng.uniform(0.5, 3, len(Y))
    sites = [fit(method, part, sample_weight=weights[part]) for part in parts[:2]]
    for part in parts[2:]:
        site = rng.randint(2)
        sites[site] = sites[site].update(X[part], Y[part], sample_weight=weights[part])
    is_gone = (rng.rand(len(Y)) < 0.3) | (rng.choice([*"abcde"]) == Y)
    model = sites[0].merge(sites[1]).forget(X[is_gone], Y[is_gone])
    expected = fit(method, ~is_gone, sample_weight=weights[~is_gone])
    assert_same(model, expected)
    found = model.inspect()
    assert found["learned_examples"] == sum(found["image_counts"]) == np.sum(~is_gone)
    assert model.classify(QUERIES).probabilities.shape[1] == len(expected.class_names)


@each_head
def test_merged_classes_and_weights_equal_other_labels_and_copies(method):
    assert_same(fit(method).edit(merge={"a": "c"}), fit(method, labels=np.where(Y == "a", "c", Y)))
    copies = np.arange(len(Y)) % 3
    assert_same(fit(method, sample_weight=copies), fit(method, np.repeat(range(len(Y)), copies)))


def test_many_updates_are_solved_when_the_model_is_next_asked(monkeypatch):
    model, solves, solve = fit(methods.Lda(), np.s_[::2]), [], heads.solve_lda
    monkeypatch.setattr(heads, "solve_lda", lambda *a, **k: solves.append(1) or solve(*a, **k))
    buffer, earlier = np.zeros((1, 32), "f"), []
    for row in range(1, len(Y), 2):
        buffer[:] = X[row]
        earlier.append(model := model.update(buffer, Y[[row]]))
    assert not solves
    model.classify(QUERIES), model.classify(QUERIES)
    assert len(solves) <= 6  # the head's, and those of the folds that calibrate it
    assert_same(model, fit(methods.Lda()))
    first = [1, *range(0, len(Y), 2)]
    assert_same(pickle.loads(pickle.dumps(earlier[0])), fit(methods.Lda(), first))


def test_a_backlog_is_learned_once_it_is_large(monkeypatch):
    monkeypatch.setattr("spma_jax.model.update._MOST_IN_A_BACKLOG", 20 * 32)
    model = fit(methods.Lda(), np.s_[:40]).update(X[40:55], Y[40:55]).update(X[55:], Y[55:])
    assert not model._latest.backlog
    assert_same(model, fit(methods.Lda()))


def test_one_fold_calibrates_many_examples_and_leaves_the_head_as_it_is():
    x, y = rows.drawn([900] * 3, spread=0.25)
    model = spma_jax.fit(methods.Lda(), x, y)
    assert_same(model, spma_jax.fit(methods.Lda(), x, y, config={"calibrate": False}))
    assert model.evaluate(*rows.drawn([900] * 3, 1, spread=0.25))["calibration_error"] < 0.04


def test_forgetting_a_wrong_batch_takes_back_its_part_of_the_calibration(tmp_path):
    model, (wrong, _) = fit(methods.Lda()), rows.drawn([60], 5)
    model.update(wrong, ["b"] * 60).save(tmp_path / "model")
    poisoned = spma_jax.load_model(tmp_path / "model")
    restored = poisoned.forget(wrong, ["b"] * 60)
    sure = [
        each.classify(QUERIES).probabilities.max(1).mean() for each in (model, poisoned, restored)
    ]
    assert restored.inspect()["calibration_examples"] == model.inspect()["calibration_examples"]
    assert sure[2] == pytest.approx(sure[0], abs=0.02) and sure[1] < sure[0] - 0.1
    assert b"examples" not in (tmp_path / "model").read_bytes().replace(b"holdout_examples", b"")


def test_a_correction_moves_an_example_and_weighs_it_until_it_comes_out_right():
    method, wrong = methods.RandomRidge(width=150), Y.copy()
    wrong[[0, 62, 63]] = "c", "x", "x"
    moved = fit(method, labels=wrong).correct(X[[0, 62, 63]], Y[[0, 62, 63]])
    assert not moved.uncorrected and "x" not in moved.class_names
    assert_same(
        moved.forget(X[[0, 62, 63]], Y[[0, 62, 63]]), fit(method, np.delete(range(89), [0, 62, 63]))
    )
    model = fit(methods.RandomRidge(width=40))
    assert model.update(QUERIES[:1], ["e"]).classify(QUERIES[:1]).labels.tolist() == ["a"]
    assert model.correct(QUERIES[:1], ["e"]).classify(QUERIES[:1]).labels.tolist() == ["e"]


def test_a_correction_that_cannot_work_is_named_and_weighs_no_more_than_others(caplog):
    line = (
        np.linspace(1, 2, 50)[:, None] * np.eye(2)[[0]],
        np.linspace(1, 2, 50)[:, None] * np.eye(2)[[1]],
    )
    model = spma_jax.fit(methods.Ncm(), np.concatenate(line), [0] * 50 + [1] * 50)
    x, y = np.float32([[0, 3], [3, 0]]), [1, 1]
    corrected = model.correct(x, y)
    assert corrected.uncorrected == (1,) and "example 1" in caplog.text
    np.testing.assert_allclose(corrected.predict(x), model.update(x, y).predict(x), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.forget(QUERIES[:2], ["a", "a"]), "has not learned 2 of the 2"),
        (lambda m: m.forget(X[:1], ["b"]), "learned it as 'a'"),
        (lambda m: m.forget(X[:1], ["a"]).forget(X[:1], ["a"]), "has not learned"),
        (lambda m: m.forget(X, Y), "no example at all"),
        (lambda m: m.edit(remove="b").forget(X[:1], ["a"]), "removed from this model"),
        (lambda m: m.merge(fit(methods.Lda(), np.s_[28:33])), "the same 5 example"),
        (lambda m: m.merge(fit(methods.Ncm())), "their method differs"),
        (lambda m: m.merge(fit(methods.Lda(shrinkage=0.5))), "shrinkage differs"),
        (lambda m: m.merge(spma_jax.fit(methods.Lda(), X[:, :9], Y)), "shape of their inputs"),
        (lambda m: m.merge(spma_jax.fit(methods.Lda(), X + 99, Y)), "scale that each has found"),
        (lambda m: m.merge("other.model"), "expected a Model"),
        (lambda m: m.edit(merge={"a": "b", "b": "c"}), "into a class that stays"),
        (lambda m: m.correct(X[[0, 0]], ["a", "b"]), "under two labels"),
        (lambda m: m.update(QUERIES, ["a"] * 20, sample_weight=[1, 2]), r"must be \(20,\)"),
        (lambda m: m.update(QUERIES[:1], ["a"], sample_weight=[np.nan]), "between 0 and"),
        (lambda _: fit(methods.Lwf(), sample_weight=2), "cannot weigh examples"),
        (lambda _: fit(methods.Ridge(penalty_from="holdout")).forget(X, Y), "cannot forget"),
        (
            lambda _: fit(HEADS["ranpac"], np.s_[:40]).merge(
                fit(HEADS["ranpac"], np.s_[40:], seed=1)
            ),
            "random layer differs",
        ),
    ],
)
def test_what_would_not_be_exact_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(fit(methods.Lda()))


def test_the_commands_merge_forget_and_correct(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, part in {"a": np.s_[::2], "b": np.s_[1::2], "wrong": np.s_[:10]}.items():
        rows.saved(f"{name}.npz", X[part], Y[part])
    for name in "ab":
        flags = f"--config.data.source={name}.npz", "--config.presets.random_ridge.width=150"
        assert (
            command(
                "train",
                "--config=rows",
                *flags,
                "--config.data.standardize=never",
                f"--workdir=run{name}",
            )
            == 0
        )
        assert command("export", f"run{name}", f"--output={name}") == 0
    assert command("merge", "a", "b", "--output=both") == 0
    assert command("forget", "both", "--data=wrong.npz", "--output=less") == 0
    assert_same(spma_jax.load_model("less"), fit(HEADS["random_ridge"], np.s_[10:]))
    assert command("correct", "less", "--data=wrong.npz", "--output=again") == 0
    assert command("edit", "again", "--merge", "d", "e", "--output=fewer") == 0
    assert spma_jax.load_model("fewer").inspect()["image_counts"] == [30, 12, 20, 27]
    (tmp_path / "a.private").unlink()
    assert command("forget", "a", "--data=wrong.npz", "--output=no") == 2
    assert "without a.private" in capsys.readouterr().err
    assert command("merge", "a", "a", "--output=no") == 2
    assert command("merge", "a", "b", "--output=both") == 2


def test_a_large_task_that_threads_share_gives_the_same_head(monkeypatch):
    expected = fit(methods.Lda(), sample_weight=1 + np.arange(len(Y)) % 3)
    monkeypatch.setattr("spma_jax.methods._shared.closed_form._MOST_IN_FLOAT64", 0)
    monkeypatch.setattr("spma_jax.methods._shared.closed_form.usable_cores", lambda: 3)
    assert_same(fit(methods.Lda(), sample_weight=1 + np.arange(len(Y)) % 3), expected)


def test_forgetting_spares_another_label_and_copies_that_count_apart():
    model, twice = fit(methods.Lda()), [*range(len(Y)), 0]
    both = spma_jax.fit(methods.Lda(), X[twice], [*Y, "b"], config={"data.standardize": "never"})
    assert_same(both.forget(X[:1], ["b"]), model)
    assert_same(fit(methods.Lda(), twice).forget(X[:1], Y[:1]), fit(methods.Lda(), np.s_[1:]))
    again = model.update(X[:9], Y[:9], sample_weight=3, config={"data.group_equal": False})
    assert_same(again.forget(X[:9], Y[:9]), model)


def test_learned_examples_in_a_sources_test_set_are_forgotten_too(tmp_path):
    np.savez(tmp_path / "x.npz", x_train=X[:4], y_train=Y[:4], x_test=X[4:8], y_test=Y[4:8])
    assert_same(fit(methods.Lda()).forget(tmp_path / "x.npz"), fit(methods.Lda(), np.s_[8:]))


def test_a_calibration_is_kept_or_refused_as_its_examples_allow():
    method, wrong = methods.Lda(), np.array(["e", *Y[1:]])
    assert fit(method, labels=wrong).correct(X, Y).inspect()["calibration_examples"] == len(Y) - 1
    with pytest.raises(ValueError, match="not calibrated"):
        fit(method, Y == "a").merge(fit(method, Y == "b")).probabilities(QUERIES)
