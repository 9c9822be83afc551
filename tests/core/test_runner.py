"""The runner is the same core, and its configs take the same objects."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from ml_collections import ConfigDict

import spma_jax
from spma_jax import methods
from tests.core.examples import QUICK, Net, rows

pytestmark = pytest.mark.usefixtures("one_device")
X = rows(range(6), seed=1)[0]


def _source(path, *parts):
    x, y = map(np.concatenate, zip(*parts, strict=True))
    x_test, y_test = rows(np.unique(y), seed=1)
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return str(path)


def _config(source, **fields):
    return ConfigDict(
        dict(protocol="incremental", seeds=(3,), data={"source": source}, **QUICK) | fields
    )


@pytest.mark.parametrize(
    "method",
    [
        methods.Gatf(feature_dim=4, expansion=2, num_samples=100),
        methods.Lda(),
        pytest.param(methods.Icarl(replay_size=20), marks=pytest.mark.slow),
        pytest.param(methods.Pass(), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_fit_and_update_give_what_a_run_gives(method, tmp_path):
    tasks, net = [rows([0, 1]), rows([2, 3]), rows([4, 5])], Net(nnx.Rngs(0))
    config = _config(
        _source(tmp_path / "rows.npz", *tasks), methods=(method,), num_tasks=3, model=net
    )
    if isinstance(method, methods.Lda):
        del config["epochs"], config["batch_size"]
    config.presets = {"gatf": {"holdout_examples": 0}}  # `fit` learns every example.
    spma_jax.run(config, tmp_path / "run")
    model = (
        spma_jax.fit(method, *tasks[0], backbone=net, seed=3, **QUICK)
        .update(*tasks[1])
        .update(*tasks[2])
    )
    expected = spma_jax.export(tmp_path / "run", backbone=net).predict(X)
    np.testing.assert_allclose(model.predict(X), expected, 2e-3, 2e-3)


def test_fit_and_update_give_what_a_shift_gives(tmp_path):
    domains = [rows(range(3), seed=n, shift=float(n)) for n in (0, 2, 3)]
    old, *new = (_source(tmp_path / f"{n}.npz", domain) for n, domain in enumerate(domains))
    method = methods.SpmaOg(anchors_per_class=8, replay_batch_size=8, num_charts=2, chart_rank=2)
    config = _config(old, protocol="shift", methods=(method,), teacher_epochs=4)
    config.data.new_sources = tuple(new)
    spma_jax.run(config, tmp_path / "run")
    model = (
        spma_jax.fit(method, *domains[0], seed=3, **QUICK).update(*domains[1]).update(*domains[2])
    )
    np.testing.assert_allclose(
        model.predict(X), spma_jax.export(tmp_path / "run").predict(X), 1e-4, 1e-5
    )


class Held(spma_jax.Method):
    class Settings(spma_jax.MethodSettings):
        weight: float = 0.0

    def loss(self, batch):
        drift = batch.mean(jnp.square(batch.features - batch.old_features).mean(1))
        return super().loss(batch) | {"drift": self.settings.weight * drift}


def test_a_config_takes_objects_classes_and_a_module(tmp_path):
    config = spma_jax.get_config("digits_incremental")
    config.update(QUICK, seeds=(1,), num_tasks=2, diagnostics=False)
    config.data.source = _source(tmp_path / "rows.npz", rows(range(4)))
    config.model = Net(nnx.Rngs(0))
    config.methods = (
        "finetune",
        Held,
        Held(weight=50).named("strong"),
        methods.Ncm(balanced=False),
    )
    runs = spma_jax.run(config, workdir := tmp_path / "run")["runs"]
    assert [run["method"] for run in runs] == ["finetune", "Held", "strong", "Ncm"]

    def features(method):
        return spma_jax.export(workdir, method=method, backbone=Net(nnx.Rngs(1))).features(X)

    np.testing.assert_allclose(features(Held), features("finetune"), 1e-5, 1e-6)
    assert not np.allclose(features(config.methods[2]), features("finetune"), 1e-3)
    assert features("Ncm").shape == (len(X), 8)  # A built-in method needs no code of the user's.
    assert (
        spma_jax.export(workdir, method="Ncm", backbone=Net(nnx.Rngs(1))).classify(X).labels[0] == 0
    )
    assert spma_jax.run(config, workdir)["runs"] == runs

    def refuses(message, **fields):
        other = spma_jax.get_config("digits_incremental")
        for name, value in (config.to_dict() | fields).items():
            other[name] = value
        with pytest.raises(ValueError, match=message):
            spma_jax.run(other, workdir)

    edited = type("Held", (Held,), {"scale": 2.0})
    refuses("weight was 50.0 and is now 5.0", methods=(Held(weight=5).named("strong"),))
    refuses("the content of Held has changed", methods=(edited,))
    refuses("model.factory has changed", model=Net(nnx.Rngs(0), dropout=0.5))
    refuses("model.pretrained has changed", model=Net(nnx.Rngs(1)))
    refuses("no repeats", methods=(Held, Held(weight=2)))
    refuses("is taken", methods=(Held().named("lda"),))
