"""Sizes past any real use, and what a launch says and leaves alone."""

import subprocess
import sys

import numpy as np
import pytest

import spma_jax
from spma_jax import cli
from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from tests import tiny


def numbers(count):
    return ",".join(map(str, range(1, count + 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 10**9}, "epochs must be at most 100,000"),
        ({"methods": "er@teacher_epochs=1000000000"}, "must be at most 100,000"),
        ({"seeds": numbers(100_000)}, "seeds must be at most 1,000 values"),
        (
            {
                f"sweep.grid.{name}": numbers(100)
                for name in ("epochs", "batch_size", "model.width")
            },
            "1,000,000 or more points, and the limit is 10,000",
        ),
        ({"seeds": numbers(1000), "sweep.grid.epochs": numbers(21)}, "21,000 or more runs"),
    ],
)
def test_a_launch_past_a_limit_is_refused_with_nothing_written(changes, message, tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path / "run", changes)]) == 2
    assert message in (said := capsys.readouterr().err)
    assert len(said) < 300
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("shape", "message"), [((50_001, 2), "50,001 classes"), ((2, 2, 5000), "side of 5,000 pixels")]
)
def test_so_is_such_data(shape, message, tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.zeros(shape, np.uint8), y_train=np.arange(shape[0]))
    with pytest.raises(ValueError, match=message):
        read_images(DataSettings(source=str(tmp_path / "a.npz")))


@pytest.mark.slow
def test_a_launch_first_says_how_much_it_will_do(tmp_path, messages, trained_phases):
    spma_jax.run(tiny.digits({"seeds": "1,2"}), tmp_path)
    line = f"0 finished, 2 to train, in {len(trained_phases)} steps"
    assert messages.text.index(line) < messages.text.index("task 1 of 3")
    assert "Scored on 60 (the source's test set). A run learns 6 classes." in messages.text


def test_each_run_gives_its_score_before_the_next_one_trains(tmp_path, messages):
    first, second = spma_jax.run(tiny.digits({"seeds": "1,2"}), tmp_path)["runs"]
    line = "seed {seed}, gatf: finished, with a_last {metrics[a_last]:.3f}".format
    texts = line(**first), "seed 2, task 1 of 3", line(**second)
    places = [messages.text.index(text) for text in texts]
    assert places == sorted(places)


def test_the_library_changes_no_setting_of_the_process(tmp_path):
    code = f"""
import logging, os, warnings, jax, matplotlib, numpy
from PIL import Image
def settings():
    return Image.MAX_IMAGE_PIXELS, dict(jax.config.values), numpy.geterr(), logging.root.level
before = settings()
import spma_jax
spma_jax.load_model, spma_jax.run
Image.new("RGB", (4, 4)).save({str(tmp_path / "a.jpg")!r})
from spma_jax.data.readers.photos import Framing
Framing().read({str(tmp_path / "a.jpg")!r}, (2, 2, 3))
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ("np.zeros(2)", "np.zeros(3)", "must return init_memory's shapes"),
        ("np.zeros(2)", "np.array(['x', 'y'])", "must be an array of one or more numbers"),
        ("np.zeros(next(sizes))", "task.memory['a']", "the same shapes in every call"),
    ],
)
def test_a_memory_that_changes_its_form_is_named(first, later, message, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import itertools, numpy as np, spma_jax\nsizes = itertools.count(1)\n"
        "class Mine(spma_jax.Method):\n"
        f"    def init_memory(self, setup): return dict(a={first})\n"
        f"    def end_task(self, task): return dict(a={later})\n"
    )
    with pytest.raises(ValueError, match=message):
        spma_jax.run(tiny.digits({"methods": tmp_path / "mine.py:Mine"}), tmp_path / "run")
