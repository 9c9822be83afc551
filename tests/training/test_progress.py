import sys

import pytest

import spma_jax
from spma_jax import cli
from spma_jax.system import messages
from spma_jax.training.progress import Progress
from tests import tiny


def count_to_three():
    progress = Progress(5)
    progress.start_phase("seed7/teacher", "seed 7, teacher")
    progress.skip(1)
    for step in range(3):
        progress.advance(ends_phase=step == 2)
    progress.close()


def test_plain_lines_off_a_terminal(capsys):
    with messages.shown():
        count_to_three()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("seed 7, teacher: 3/4 steps")
    assert line.endswith(" left")


def test_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with messages.shown():
        count_to_three()
    output = capsys.readouterr().err
    assert "\rseed 7, teacher   0%|" in output
    assert "\n" not in output


@pytest.mark.slow
def test_the_library_only_logs_and_the_command_names_each_task(
    tmp_path, capsys, caplog, monkeypatch
):
    caplog.set_level("INFO", "spma_jax")
    with monkeypatch.context() as terminal:
        terminal.setattr(sys.stderr, "isatty", lambda: True)
        spma_jax.run(tiny.digits(), tmp_path / "library")
    assert capsys.readouterr() == ("", "")
    assert cli.main(["train", *tiny.flags(tmp_path / "command", name="digits_incremental")]) == 0
    lines = capsys.readouterr().err.splitlines()
    titles = [line.partition(":")[0] for line in lines if line.startswith("seed")]
    assert list(dict.fromkeys(titles)) == [
        "seed 1, task 1 of 3",
        "seed 1, gatf, task 2 of 3",
        "seed 1, gatf, task 3 of 3",
        "seed 1, gatf",
    ]
    assert "seed 1, gatf, task 3 of 3" in caplog.text
