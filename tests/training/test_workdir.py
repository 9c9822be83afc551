"""A workdir holds one experiment, and refuses whatever would mix in another."""

import json
import shutil
import subprocess
import sys

import pytest
from tensorboardX.proto.event_pb2 import Event

import spma_jax
from spma_jax.storage.workdir import Workdir
from tests import tiny


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    return workdir, spma_jax.run(tiny.config(), workdir)


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "moved here")


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def test_results_and_the_record_of_the_run(finished):
    workdir, results = finished
    assert results == json.loads((workdir / "results.json").read_text())
    assert results["format_version"] == 3
    (run,) = results["runs"]
    assert (run["method"], run["variant"], run["seed"], run["devices"]) == ("spma", "", 7, 2)
    scores = run["metrics"]
    old, new = scores["old_after"], scores["new_after"]
    assert scores["harmonic_mean"] == pytest.approx(2 / (1 / old + 1 / new))
    assert scores["forgetting"] == pytest.approx(scores["old_before"] - old)
    assert all(0 < scores[name] < 1 for name in ("cka", "anchor_cka", "distance_correlation"))
    record = json.loads((workdir / "config.json").read_text())
    assert record["config"]["model"]["width"] == 16
    assert record["environments"][0]["hardware"]["devices"] == ["cpu", "cpu"]


def test_tensorboard_holds_what_the_jsonl_does(finished):
    (path,) = (finished[0] / "logs/seed7/spma").glob("events.*")
    stream, board = path.read_bytes(), {}
    while stream:
        length = int.from_bytes(stream[:8], "little")
        event, stream = Event.FromString(stream[12 : 12 + length]), stream[16 + length :]
        board |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    expected = {
        (line["step"], name): value
        for line in tiny.logged(finished[0], "seed7/spma")
        for name, value in line.items()
        if name not in ("format_version", "step", "epoch")
    }
    assert board == expected
    assert (tiny.STEPS, "support") in board


@pytest.mark.parametrize(
    ("field", "value"),
    [("epochs", 4), ("model.width", 8), ("presets.spma.chart", 0.5), ("data.test_per_class", 9)],
)
def test_a_change_that_alters_results_is_refused_by_name(workdir, field, value):
    before = tiny.contents(workdir)
    with pytest.raises(ValueError, match=f"{field} was .* and is now {value}"):
        spma_jax.run(tiny.config({field: value}), workdir)
    assert tiny.contents(workdir) == before


def test_changes_that_alter_no_result_are_allowed(workdir, finished):
    changes = {"checkpoint_seconds": 1, "log_every": 5, "presets.er.replay": 3}
    assert spma_jax.run(tiny.config(changes), workdir) == finished[1]


@pytest.mark.slow
def test_a_method_that_saved_nothing_can_be_retuned(workdir):
    with pytest.raises(FloatingPointError, match="It saved nothing"):
        spma_jax.run(tiny.config({"methods": "er", "presets.er.anchor": 3e38}), workdir)
    assert len(spma_jax.run(tiny.config({"methods": "er"}), workdir)["runs"]) == 2


def test_a_failed_save_names_its_folder(workdir, monkeypatch):
    def full_disk(*_, **__):
        raise ValueError("No space left on device")

    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.save", full_disk)
    with pytest.raises(OSError, match=r"cannot save .*seed8/teacher: No space left"):
        spma_jax.run(tiny.config({"seeds": 8}), workdir)


def test_a_field_newer_than_the_workdir_counts_as_its_default(workdir, finished):
    edit_json(workdir / "config.json", lambda record: record["identity"]["shared"].pop("data.flip"))
    with pytest.raises(ValueError, match=r"data\.flip was False"):
        spma_jax.run(tiny.config({"data.flip": True}), workdir)
    assert spma_jax.run(tiny.config(), workdir) == finished[1]


@pytest.mark.parametrize("name", ["config.json", "results.json"])
def test_a_newer_or_damaged_file_is_named(workdir, name):
    edit_json(workdir / name, lambda record: record.update(format_version=4))
    with pytest.raises(ValueError, match=f"{name} has format version 4"):
        spma_jax.run(tiny.config(), workdir)
    for text in ('{"format_ver', '{"format_version": 1}'):
        (workdir / "config.json").write_text(text)
        with pytest.raises(ValueError, match=r"cannot read .*config\.json"):
            spma_jax.run(tiny.config(), workdir)


def test_checkpoints_of_unknown_origin_are_not_adopted(workdir):
    (workdir / "config.json").unlink()
    with pytest.raises(ValueError, match=r"no config\.json"):
        spma_jax.run(tiny.config(), workdir)


def test_a_second_process_is_refused(workdir):
    before = tiny.contents(workdir)
    with Workdir(workdir).locked():
        command = [sys.executable, "launch.py", *tiny.flags(workdir, {"seeds": 8})]
        second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 2
    cause = f"workdir {workdir} is in use by another process. Wait for it to end, or stop it."
    assert second.stderr == f"spma-jax: error: {cause}\n"
    assert tiny.contents(workdir) == before
