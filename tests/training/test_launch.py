"""What a launch says of its hardware, and what it loads and limits."""

import subprocess
import sys

import pytest
import threadpoolctl

import spma_jax
from spma_jax.training.progress import Progress
from tests import tiny


@pytest.mark.parametrize(
    ("script", "warns"),
    [("echo 'Tesla V100-SXM2-16GB, 535.104.05'", True), ("echo 'No devices'; exit 6", False)],
)
def test_a_launch_names_its_devices_and_an_idle_gpu(script, warns, tmp_path, monkeypatch, messages):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    spma_jax.run(tiny.config(), tmp_path / "run")
    said = messages.text
    assert "Running on 2 x cpu, in float32" in said
    assert ("GPU (Tesla V100-SXM2-16GB, driver 535.104.05)" in said) == ("cuda12" in said) == warns


def test_blas_has_one_thread_during_steps_alone(tmp_path, monkeypatch):
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    spma_jax.run(tiny.config(), tmp_path / "loads every library")
    seen = set()
    monkeypatch.setattr(Progress, "advance", lambda *_, **__: seen.update(threads()))
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        spma_jax.run(tiny.config(), tmp_path / "run")
        assert (seen, threads()) == ({1}, {2})


def test_slow_imports_wait_until_they_are_needed():
    slow = {"sklearn", "matplotlib", "orbax.checkpoint", "scipy.stats", "tensorboardX"}
    code = f"import sys, spma_jax.experiment.runner; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
