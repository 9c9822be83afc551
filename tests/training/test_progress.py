import sys

from spma_jax.training.progress import Progress


def count_to_three():
    progress = Progress(5)
    progress.start_phase("seed7/teacher", restored_steps=1)
    for step in range(3):
        progress.advance(ends_phase=step == 2)
    progress.close()


def test_plain_lines_off_a_terminal(capsys):
    count_to_three()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("seed7/teacher: 3/4 steps")
    assert line.endswith(" left")


def test_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    count_to_three()
    output = capsys.readouterr().err
    assert "\rseed7/teacher   0%|" in output
    assert "\n" not in output
