"""Which rows of a sweep make up each curve."""

import itertools

from spma_jax.experiment.pool import Pool
from spma_jax.experiment.report.drawing import styled
from spma_jax.experiment.report.sweep_figures import replay_budget, weight_curves


def pooled(rates, weights, budgets):
    runs = []
    for rate, weight, budget, seed in itertools.product(rates, weights, budgets, (1, 2)):
        variant = f"learning_rate={rate}@geometry={weight}@anchors.per_class={budget}"
        preset = {f"presets.spma@{variant}.geometry": weight}
        preset |= {f"spma@{variant}: learning_rate": rate}
        # A value that equals the shared one is not recorded as a change.
        preset |= {f"spma@{variant}: anchors.per_class": budget} if budget != 64 else {}
        old = weight + budget / 1000 + seed / 100
        metrics = {"old_after": old, "new_after": rate, "harmonic_mean": old + rate}
        runs.append(dict(method="spma", variant=variant, seed=seed, preset=preset, metrics=metrics))
    return Pool([{"identity": {"shared": {"anchors.per_class": 64}}}], runs, 0)


def points(plot):
    return [part.round(3).tolist() for part in plot.figure.axes[0].lines[0].get_xydata().T]


def test_each_curve_varies_one_field_with_the_others_at_their_best():
    pool = pooled((0.1, 0.2), (0.5, 0.0), (64, 1, 4))
    with styled():
        assert points(weight_curves(pool)) == [[0.079, 0.579], [0.2, 0.2]]
        (line,) = replay_budget(pool).figure.axes[0].lines
        assert line.get_label() == "spma@learning_rate=0.2@geometry=0.5"
        assert points(replay_budget(pool)) == [[1, 4, 64], [0.516, 0.519, 0.579]]


def test_there_is_no_figure_of_what_does_not_vary():
    assert weight_curves(pooled([0.1], [0.5], [1, 4])) is None
    assert replay_budget(pooled([0.1, 0.2], [0.5], [4])) is None


def test_a_collapsed_method_does_not_set_the_scale_of_another():
    pool = pooled([0.7], (0.5, 0.6), [64])
    collapsed = [
        run | {"method": "er", "metrics": run["metrics"] | {"new_after": 0.1}} for run in pool.runs
    ]
    for run in collapsed:
        run["preset"] = {path.replace("spma", "er"): v for path, v in run["preset"].items()}
    with styled():
        sound, broken = weight_curves(Pool(pool.records, pool.runs + collapsed, 0)).figure.axes
    assert broken.get_ylim()[1] < 0.4 < sound.get_ylim()[0]
