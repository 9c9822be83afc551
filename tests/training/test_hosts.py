"""Two real processes on loopback, each given its own workdir, as if on its own disk."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from spma_jax import cli
from tests import tiny
from tests.training import runs

# One block, as in the processes that they launch.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_block")]


def launch(name, source, root, *, changes=({}, {}), stops=("- 0", "- 0"), devices=1, slurm=False):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, processes = f"127.0.0.1:{port}", []
    for index in range(2):
        variables = {
            "STOP": stops[index],
            "JAX_NUM_CPU_DEVICES": devices,
            "JAX_PLATFORMS": "cpu",
            "JAX_COORDINATOR_BIND_ADDRESS": address,
        }
        if slurm:
            hosts = ["--cluster=slurm"]
            job = dict(JOB_ID=1, STEP_NODELIST="127.0.0.1", NTASKS=2, PROCID=index, LOCALID=index)
            variables |= {f"SLURM_{key}": value for key, value in job.items()}
            variables["JAX_COORDINATOR_PORT"] = port
        else:
            hosts = [f"--coordinator={address}", "--num-processes=2", f"--process-id={index}"]
        flags = runs.flags(name, source, root / str(index), changes[index])
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", "tests.one_block", *flags, *hosts],
                env=environment | {key: str(value) for key, value in variables.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    print(*(errors for _, errors in outputs))
    return [process.returncode for process in processes], *zip(*outputs, strict=True)


def test_four_devices_on_two_hosts_resume_after_a_kill_and_match_one(
    npy_folder, tmp_path, one_device
):
    name, changes = runs.INCREMENTAL, [runs.STREAMED | {"checkpoint_seconds": 0}] * 2
    setup = dict(changes=changes, devices=2)
    codes, _, _ = launch(name, npy_folder, tmp_path, stops=["SIGKILL 18"] * 2, **setup)
    assert codes[0] == -signal.SIGKILL
    codes, tables, messages = launch(name, npy_folder, tmp_path, **setup)
    assert codes == [0, 0]
    assert "resuming after step 16 of 20" in messages[0]
    assert "resuming" not in messages[1]
    assert ["A_last" in table for table in tables] == [True, False]
    assert os.listdir(tmp_path) == ["0"]
    assert json.loads((tmp_path / "0/results.json").read_text())["runs"][0]["devices"] == 4

    assert runs.train(name, npy_folder, tmp_path / "alone") == 0
    runs.assert_same_outcome(name, tmp_path / "0", tmp_path / "alone", tolerance=1e-3)


def test_a_signal_to_one_host_stops_both_and_one_process_can_finish(
    npy_folder, tmp_path, one_device
):
    mlp, stops = {"model.backbone": "mlp"}, ("- 0", "SIGTERM 23")
    codes, _, _ = launch(
        runs.SHIFT, npy_folder, tmp_path, changes=[mlp] * 2, stops=stops, slurm=True
    )
    assert codes == [75, 75]
    assert tiny.saved(tmp_path / "0", "seed7/spma").step == 16
    for workdir in ("0", "alone"):
        assert runs.train(runs.SHIFT, npy_folder, tmp_path / workdir, mlp) == 0
    runs.assert_same_outcome(runs.SHIFT, tmp_path / "0", tmp_path / "alone", tolerance=1e-3)


def test_a_fault_on_one_host_leaves_none_waiting(npy_folder, tmp_path):
    mlp = [{"model.backbone": "mlp"}] * 2
    codes, _, messages = launch(
        runs.SHIFT, npy_folder, tmp_path, changes=mlp, stops=("FAULT 2", "- 0")
    )
    assert codes[0] == 2
    assert codes[1] != 0
    assert "error: No space left" in messages[0]


def test_hosts_that_were_given_different_experiments_both_refuse(npy_folder, tmp_path):
    codes, _, messages = launch(runs.SHIFT, npy_folder, tmp_path, changes=({}, {"epochs": 9}))
    assert codes == [2, 2]
    assert all("process 1: epochs differs from that of process 0" in text for text in messages)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--process-id=0"], "go together"),
        (["--coordinator=127.0.0.1", "--num-processes=2", "--process-id=0"], "must be HOST:PORT"),
    ],
)
def test_incomplete_flags_are_refused(flags, message, tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_slurm_outside_a_job_is_named(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM")}
    command = [sys.executable, "launch.py", *tiny.flags(tmp_path), "--cluster=slurm"]
    launched = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert launched.returncode == 2
    assert "start it with srun" in launched.stderr
