"""`train --jobs` gives what one process gives, and stops and resumes as that does."""

import json
import signal
import subprocess
import sys
import time

import chex
import numpy as np
import pytest

from spma_jax import cli
from spma_jax.system import locks
from spma_jax.system.processes import share_of_cores
from tests import tiny

_SHIFT = {"methods": "spma,plain_ft", "seeds": "7,8"}
# Two methods share their networks, and all three a first task.
_INCREMENTAL = {"methods": "sdc,lwf,ldc", "num_tasks": 2, "data.num_classes": 4}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")  # as this process has
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


def names(workdir):
    files = (path.relative_to(workdir) for path in workdir.glob("*/*/*"))
    return sorted(map(str, files))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"), [("ribbon_shift", _SHIFT), ("digits_incremental", _INCREMENTAL)]
)
def test_two_jobs_give_the_results_and_folders_of_one(name, fields, tmp_path, capsys):
    alone, together = tmp_path / "alone", tmp_path / "together"
    said = []
    for workdir, jobs in ((alone, 1), (together, 2)):
        assert cli.main(["train", *tiny.flags(workdir, fields, name), f"--jobs={jobs}"]) == 0
        said.append([line for line in capsys.readouterr().err.splitlines() if " steps, " in line])
    assert list(tiny.metrics(together)) == list(tiny.metrics(alone))
    chex.assert_trees_all_close(tiny.metrics(together), tiny.metrics(alone), atol=1e-3)
    assert names(together) == names(alone)
    # Each phase is trained once, and the count ends at its total.
    assert len(said[1]) == len(said[0])
    done, total = said[1][-1].split(": ")[1].split()[0].split("/")
    assert done == total


@pytest.mark.slow
def test_a_first_task_that_diverges_fails_every_run_that_waits_for_it(tmp_path):
    fields = _SHIFT | {"seeds": 7, "teacher_learning_rate": 1e6}
    assert cli.main(["train", *tiny.flags(tmp_path, fields), "--jobs=2"]) == 1
    failed = results(tmp_path)["failed"]
    assert [run["method"] for run in failed] == ["spma", "plain_ft"]
    assert all("teacher diverged" in run["reason"] for run in failed)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_launch_and_save_their_work_if_they_can(number, tmp_path):
    flags = tiny.flags(tmp_path, _SHIFT | {"teacher_epochs": 10**5})
    code = "import sys; from spma_jax import cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", code, "train", *flags, "--jobs=2"]
    logs = [tmp_path / f"logs/seed{seed}/teacher/terms.jsonl" for seed in (7, 8)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launch:
        while not all(log.exists() and log.stat().st_size for log in logs):
            assert launch.poll() is None
            time.sleep(0.1)
        launch.send_signal(number)
        said = launch.stderr.read()  # It ends only once every worker has.
    assert "Traceback" not in said
    assert "Warning" not in said
    with locks.held(tmp_path / ".lock"):
        steps = [getattr(tiny.saved(tmp_path, f"seed{s}/teacher"), "step", 0) for s in (7, 8)]
    assert (launch.returncode, all(steps)) == (
        (75, True) if number == signal.SIGTERM else (-9, False)
    )


def test_fewer_than_one_job_is_refused(tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path), "--jobs=0"]) == 2
    assert "--jobs must be at least 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("count", "shares"), [(2, [[2, 3], [4, 6]]), (6, np.c_[[2, 3, 4, 6, 7, 2]])]
)
def test_every_job_gets_as_many_cores(count, shares):
    found = [share_of_cores([2, 3, 4, 6, 7], index, count) for index in range(count)]
    np.testing.assert_array_equal(found, shares)
