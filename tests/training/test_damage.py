"""What can be rebuilt is rebuilt, and a write that fails loses nothing and says why."""

import errno
import os
import resource
import shutil
import subprocess
import sys

import chex
import numpy as np
import pytest

import spma_jax
from spma_jax.experiment.pool import feature_view, logged_terms, pool
from spma_jax.system import files
from tests import tiny

CONFIGS = {"shift": tiny.config, "incremental": tiny.digits}
MODELS = {"shift": "seed7/spma-kept/2", "incremental": "seed1/gatf/kept/3"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def finished(originals, tmp_path):
    def copy(protocol):
        spma_jax.run(CONFIGS[protocol](), originals / protocol)
        return shutil.copytree(originals / protocol, tmp_path / "run")

    return copy


def zero(folder):
    path = max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    path.write_bytes(bytes(path.stat().st_size))


def exported(workdir):
    return spma_jax.export(workdir)._loaded.file.arrays


@pytest.mark.parametrize(
    "harm", [zero, shutil.rmtree, lambda folder: shutil.rmtree(folder.parents[1])]
)
@pytest.mark.parametrize("protocol", CONFIGS)
@pytest.mark.slow
def test_the_advice_for_a_lost_model_brings_it_back(finished, protocol, harm):
    workdir = finished(protocol)
    arrays, metrics = exported(workdir), tiny.metrics(workdir)
    harm(workdir / "checkpoints" / MODELS[protocol])
    with pytest.raises(ValueError, match="Repeat the train command"):
        exported(workdir)
    assert len(spma_jax.run(CONFIGS[protocol](), workdir)["runs"]) == 1
    chex.assert_trees_all_equal(exported(workdir), arrays)
    assert tiny.metrics(workdir) == metrics


def test_a_workdir_that_was_cleared_of_checkpoints_trains_nothing(finished, trained_phases):
    shutil.rmtree((workdir := finished("shift")) / "checkpoints")
    trained_phases.clear()
    spma_jax.run(tiny.config(), workdir)
    assert not trained_phases
    for _ in range(2):
        spma_jax.run(tiny.config({"seeds": "7,8"}), workdir)
    assert {phase.split("/")[0] for phase in trained_phases} == {"seed8"}


def test_a_lost_earlier_model_matters_only_to_a_launch_that_keeps_those(tmp_path, messages):
    spma_jax.run(tiny.digits({"keep_tasks": True}), tmp_path)
    zero(tmp_path / "checkpoints/seed1/gatf/kept-after1")
    for keeps, rebuilds in ((False, 0), (True, 1), (True, 1)):
        spma_jax.run(tiny.digits({"keep_tasks": keeps}), tmp_path)
        assert messages.text.count("and is rebuilt") == rebuilds


def test_a_damaged_teacher_is_trained_again(finished, trained_phases, tmp_path):
    zero((workdir := finished("shift")) / f"checkpoints/seed7/teacher/{tiny.STEPS}")
    trained_phases.clear()
    spma_jax.run(tiny.config({"methods": "spma@chart=0.1"}), workdir)
    assert trained_phases.count("seed7/teacher") == tiny.STEPS


@pytest.mark.parametrize(
    "text", ["", '{"format_version": 1}', '{"format_version": 1, "runs": [{}]}']
)
@pytest.mark.parametrize("protocol", CONFIGS)
def test_results_are_rebuilt_with_no_training(finished, trained_phases, protocol, text):
    metrics = tiny.metrics(workdir := finished(protocol))
    (workdir / "results.json").write_text(text)
    with pytest.raises(ValueError, match=r"results\.json.*Repeat the train command"):
        exported(workdir)
    trained_phases.clear()
    spma_jax.run(CONFIGS[protocol](), workdir)
    assert (tiny.metrics(workdir), trained_phases) == (metrics, [])
    assert (workdir / "results.damaged.json").read_text() == text


def test_damaged_logs_are_done_without(finished):
    logs = (workdir := finished("shift")) / "logs/seed7/spma"
    junk = [
        b"\0" * 99,
        b"[1]",
        b'{"step": 1e999}',
        b'{"step": 2, "new": "x"}',
        b"\xff",
        b"[" * 10**5,
    ]
    lines = (logs / "terms.jsonl").read_bytes().splitlines()
    (logs / "terms.jsonl").write_bytes(b"\n".join([*junk, *lines[1:]]))
    (logs / "features.json").write_text(
        '{"format_version": 1, "labels": 1, "teacher": 2, "student": 3}'
    )
    (run,) = pool([workdir]).runs
    assert [line["step"] for line in logged_terms(run)] == list(range(2, tiny.STEPS + 1))
    assert feature_view(run) is None


def test_files_that_belong_together_are_replaced_all_or_none(tmp_path, monkeypatch):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    files.write_together(dict.fromkeys(paths, "old"))
    room = iter([True, False])

    def sync(_):
        if not next(room):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match=r"cannot write .*b\.csv: No space left"):
        files.write_together(dict.fromkeys(paths, "new"))
    assert tiny.contents(tmp_path) == dict.fromkeys(paths, b"old")


def with_small_files(size, *words, **options):
    """Runs a command that can write only so many bytes to any file."""
    limit = f"resource.setrlimit({resource.RLIMIT_FSIZE}, ({size}, {size}))"
    code = f"import resource, sys; from spma_jax import cli; {limit}; sys.exit(cli.main())"
    options["env"] = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"} | options.get("env", {})
    command = [sys.executable, "-B", "-c", code, *map(str, words)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_predictions_that_do_not_fit_the_disk_are_an_error(finished, tmp_path, unbuffered):
    spma_jax.export(finished("shift")).save(model := tmp_path / "model")
    shape = spma_jax.load_model(model)._loaded.file.input_shape
    np.save(rows := tmp_path / "rows.npy", np.zeros((200, *shape), np.float32))
    with (tmp_path / "out.csv").open("w") as output:
        options = dict(stdout=output, env={"PYTHONUNBUFFERED": unbuffered})
        done = with_small_files(1000, "predict", model, rows, **options)
    assert done.returncode == 2
    assert done.stderr == "spma-jax: error: cannot write the standard output: File too large\n"


@pytest.mark.slow
def test_a_failed_save_gives_one_line_and_leaves_no_draft(tmp_path):
    flags = tiny.flags(tmp_path, {"model.width": 256, "teacher_epochs": 1})
    done = with_small_files(100_000, "train", *flags)
    folder = tmp_path / "checkpoints/seed7/teacher"
    assert done.returncode == 2
    assert done.stderr.endswith(f"error: cannot save a checkpoint in {folder}: File too large\n")
    assert "Traceback" not in done.stderr
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_a_failed_report_leaves_the_earlier_one(finished):
    workdir = finished("shift")
    assert with_small_files(10**9, "report", workdir).returncode == 0
    before = tiny.contents(workdir)
    done = with_small_files(20_000, "report", workdir)
    assert (done.returncode, tiny.contents(workdir)) == (2, before)
    assert "report.html: File too large" in done.stderr
