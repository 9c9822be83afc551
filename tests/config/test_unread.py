"""A field that the user has set, and that the chosen methods all ignore, is refused."""

import pytest

import spma_jax
from spma_jax import cli
from tests import rows, tiny

DIGITS, RIBBON = "digits_incremental", "ribbon_shift"
FILE = """
from ml_collections import ConfigDict

def get_config():
    data, model = dict(source="digits"), dict(backbone="mlp")
    fields = dict(data=data, model=model, learning_rate=1e-9, methods={})
    return ConfigDict(fields | dict(protocol="incremental"))
"""


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr("spma_jax.experiment.runner._missing", lambda *_: {})


@pytest.mark.parametrize(
    ("name", "changes", "unread"),
    [
        (DIGITS, {"methods": "lwf", "learning_rate": 0.5}, "learning_rate"),
        (DIGITS, {"methods": "lwf@anti_collapse=2"}, "anti_collapse"),
        (DIGITS, {"methods": "fecam", "transport.rho": 1}, "transport.rho"),
        (DIGITS, {"methods": "fecam", "presets.fecam.balanced": False}, "presets.fecam.balanced"),
        (DIGITS, {"cosine_decay": True, "milestones": 0.5}, "milestones"),
        (DIGITS, {"data.standardize": "never"}, "data.standardize"),
        (DIGITS, {"data.test_share": 0.3}, "data.test_share"),
        (RIBBON, {"methods": "er", "losses.num_neighbors": 3}, "losses.num_neighbors"),
    ],
)
def test_it_is_refused_from_a_flag_and_from_python(name, changes, unread, tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path / "run", changes, name)]) == 2
    assert f"error: {unread} would change nothing" in capsys.readouterr().err
    with pytest.raises(ValueError, match=f"{unread} would change nothing"):
        spma_jax.run(tiny.config(changes, name), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (DIGITS, {"methods": "gatf,lwf", "learning_rate": 0.5}),
        (DIGITS, {"methods": "lwf", "presets.ewc.penalty": 1}),
        (DIGITS, {"num_tasks": 1, "learning_rate": 0.5}),
        (DIGITS, {"data.test_share": 0, "data.split_seed": 3}),
        (RIBBON, {"losses.num_neighbors": 3, "data.mean": 0.5, "shift.noise": 0}),
    ],
)
def test_what_is_read_or_meant_for_others_passes(name, changes, tmp_path, untrained):
    assert cli.main(["train", *tiny.flags(tmp_path, changes, name)]) == 0


@pytest.mark.parametrize(
    ("method", "field", "value"), [("lda", "head", "linear"), ("fecam", "shrinkage", 1.0)]
)
def test_a_heads_idle_field_is_refused(method, field, value, tmp_path):
    config = rows.config(rows.saved(tmp_path / "rows.npz", *rows.drawn([5] * 2)), (method,))
    config.presets[method][field] = value
    with pytest.raises(ValueError, match=f"presets.{method}.{field} would change nothing"):
        spma_jax.run(config, tmp_path / "run")


def test_a_files_field_must_be_read_by_a_method_that_it_names(tmp_path, untrained, capsys):
    flags = "train", f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'run'}"
    (tmp_path / "mine.py").write_text(FILE.format(("lwf",)))
    assert cli.main(flags) == 2
    assert "Set presets.lwf.learning_rate instead" in capsys.readouterr().err
    (tmp_path / "mine.py").write_text(FILE.format(("lwf", "finetune")))
    assert cli.main([*flags, "--config.methods=lwf"]) == 0


def test_a_field_that_the_method_overwrites_is_refused(tmp_path):
    config = spma_jax.get_config("photos")
    config.model.update(pretrained="", trainable="lora")
    config.data.source = str(tiny.rows_file(tmp_path / "rows.npz"))
    with pytest.raises(ValueError, match=r"model\.trainable would change nothing"):
        spma_jax.run(config, tmp_path / "run")


def test_a_workdir_that_has_stored_such_a_field_resumes(tmp_path, untrained, monkeypatch):
    config = tiny.digits({"methods": "lwf@anti_collapse=2", "learning_rate": 0.5})
    with monkeypatch.context() as patch:
        patch.setattr("spma_jax.experiment.choices.Choices.refuse_unread", lambda *_: None)
        spma_jax.run(config, tmp_path)
    assert spma_jax.run(config, tmp_path)["runs"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "unread", "read"),
    [
        ("lwf", {"learning_rate": 0.5, "data.test_share": 0.3}, {"epochs": 2}),
        ("fecam", {"epochs": 7, "batch_size": 8}, {}),
        ("gatf_plus", {"classifier.shrinkage": 1, "transport.rho": 1}, {"transport.expansion": 2}),
        ("gatf", {"transport.pairwise_rows": 4}, {"classifier.shrinkage": 1, "transport.rho": 1}),
    ],
)
def test_an_update_refuses_just_what_it_does_not_read(method, unread, read, tmp_path):
    changes = {"methods": method, "data.source": tiny.rows_file(tmp_path / "first.npz")}
    spma_jax.run(tiny.digits(changes), tmp_path / "run")
    model, more = spma_jax.export(tmp_path / "run"), tiny.rows_file(tmp_path / "more.npz", [6, 7])
    for path, value in unread.items():
        with pytest.raises(ValueError, match=f"{path} would change nothing"):
            model.update(more, config={path: value})
    assert len(model.update(more, config=read).class_names) == 8
