"""Buckets, file systems with no locks, and Slurm."""

import errno
import os
import subprocess
import threading
import time
from pathlib import Path

import jax
import pytest

import spma_jax
from spma_jax import cli
from spma_jax.storage.workdir import Workdir
from spma_jax.system import hosts, locks
from spma_jax.system.interrupts import Interrupts
from tests import tiny

LWF_FAMILY = {"methods": "lwf,sdc"}


@pytest.fixture
def no_flock(monkeypatch, quick_leases):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)


@pytest.mark.parametrize(
    "config",
    [tiny.config, pytest.param(lambda: tiny.digits(LWF_FAMILY), marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_and_equals_one_on_a_disk(bucket, config, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        tiny.signal_after(patch, 21)
        spma_jax.run(config(), "gs://ours/run")
    spma_jax.run(config(), "gs://ours/run")
    spma_jax.run(config(), disk := tmp_path / "disk")
    bucket.download("ours/run/", copy := tmp_path / "copy")
    assert tiny.metrics(copy) == tiny.metrics(disk)
    logs = [{p.relative_to(f): p.read_text() for p in f.rglob("terms.jsonl")} for f in (copy, disk)]
    assert logs[0] == logs[1] != {}
    assert not [name for name in bucket.objects if "/." in name]
    method = config().methods[-1]
    models = [spma_jax.export(place, method=method) for place in ("gs://ours/run", copy, disk)]
    assert len({str(sorted(model._loaded.file.arrays.items())) for model in models}) == 1


@pytest.mark.slow
def test_jobs_in_a_bucket_are_reported_together(bucket):
    for index in range(2):
        job = {"seeds": "7,8", "sweep.jobs": 2, "sweep.index": index}
        assert cli.main(["train", *tiny.flags("gs://ours/sweep", job)]) == 0
    assert cli.main(["report", "gs://ours/sweep"]) == 0
    assert b"seeds 7, 8" in bucket.objects["ours/sweep/report.html"]


def test_brackets_in_a_path_are_plain_characters(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        tiny.signal_after(patch, 21)
        spma_jax.run(tiny.config(), odd := tmp_path / "run [1]\\")
    for workdir in (odd, tmp_path / "plain"):
        spma_jax.run(tiny.config(), workdir)
    assert tiny.metrics(odd) == tiny.metrics(tmp_path / "plain")
    assert spma_jax.export(odd).class_names


@pytest.mark.parametrize("place", ["bucket", "no_flock"])
def test_a_lease_keeps_others_out_only_while_its_holder_lives(place, request, tmp_path):
    request.getfixturevalue(place)
    folder = Workdir("gs://ours/run" if place == "bucket" else tmp_path)
    lease = folder.path / ".lock.lease"
    with folder.locked():
        left_by_a_kill = lease.read_bytes()
        with pytest.raises(ValueError, match="in use by another process"), folder.locked():
            pass
    assert not lease.exists()
    lease.write_bytes(left_by_a_kill)
    with folder.locked():
        assert lease.read_bytes()[:-300] != left_by_a_kill[:-300]


def test_a_holder_that_has_lost_its_lease_stops(no_flock, tmp_path):
    with pytest.raises(KeyboardInterrupt), Interrupts().installed(), locks.held(tmp_path / "lock"):
        for _ in range(500):
            (tmp_path / "lock.lease").write_text("another's")
            time.sleep(0.02)
    assert (tmp_path / "lock.lease").read_text() == "another's"


@pytest.mark.parametrize("kind", ["quick_leases", "no_flock"])
def test_waiting_processes_take_turns(kind, request, tmp_path):
    request.getfixturevalue(kind)
    events = []

    def second():
        with locks.in_turn(tmp_path / "lock", "work"):
            events.append("second")

    with locks.in_turn(tmp_path / "lock", "work"):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.3)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),
    ],
)
def test_a_task_that_sees_only_its_own_gpus_takes_those(variables, devices, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *place, **_: calls.append(place[3]))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    hosts.join("localhost:1", 2, 1, "slurm")
    assert calls == [devices]


@pytest.mark.parametrize(("flags", "has_cache"), [([], True), (["--cluster=slurm"], False)])
def test_several_hosts_get_no_default_cache_of_compiled_code(flags, has_cache, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": "caches"})
    assert cli.main(["train", "--config=x", "--workdir=", *flags]) == 2
    assert ("JAX_COMPILATION_CACHE_DIR" in os.environ) == has_cache


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (2, False), (75, True)])
def test_the_batch_file_requeues_only_a_stopped_run(status, requeued, tmp_path):
    for name, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "examples/train.sbatch"
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "12"}
    done = subprocess.run([script, "--workdir=w"], env=variables, capture_output=True, text=True)
    assert done.returncode == status
    assert "spma-jax train --cluster=slurm --workdir=w" in done.stdout
    assert ("scontrol requeue 12" in done.stdout) == requeued


def test_the_coordinator_listens_on_its_own_host_alone(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    hosts.join("127.0.0.1:0", 2, 0, None)
    assert calls[0]["coordinator_bind_address"] == "127.0.0.1:0"
