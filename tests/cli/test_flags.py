"""How the command line is read."""

import subprocess
import sys

import pytest

from spma_jax import cli
from spma_jax.cli.models import ModelFlags

COMMANDS = " ".join(command.__name__ for command in cli.COMMANDS)


def parsed(line):
    return cli._parse(line.split(), line.startswith(("train", "update")))[1].arguments


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("train --config=a --workdir=w --config b", "config", "b"),
        (
            "update --config.a.b_c -1 m --data=d --config.e= --output=o",
            "overrides",
            [("a.b_c", "-1"), ("e", "")],
        ),
        ("edit m --output=o --remove=none --remove [1]", "remove", ["none", "[1]"]),
        ("edit m --output=o --rename a 07 --rename c d", "rename", [("a", "07"), ("c", "d")]),
        (
            "predict m --method=none a b --factory f",
            "model",
            ModelFlags("m", factory="f", method="none"),
        ),
        ("predict m --top=2 a b", "inputs", ["a", "b"]),
        ("check s --config.data.pixel_range=-1,1", "pixel_range", "-1,1"),
        ("cache --clear=features", "clear", ["features"]),
    ],
)
def test_values_arrive_as_typed(line, name, value):
    assert parsed(line)[name] == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a command is required"),
        ("trian", 'Did you mean "train"?'),
        ("export w", "--output"),
        ("export w --output=o --meth=a", "unknown argument '--meth=a'"),
        ("export w --output=o --seed=1.5", "--seed"),
        ("export w --output=gs://ours/o", "must be a local path"),
        ("export w --output=o --config.epochs=1", "unknown argument '--config.epochs=1'"),
        ("edit m --output=o --rename a", "--rename"),
        ("cache --clear=1", "Choose from"),
    ],
)
def test_a_wrong_command_line_exits_2_with_one_line(line, message, capsys, bucket):
    assert cli.main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_help_is_plain_text_and_loads_no_jax():
    code = (
        "import sys; from spma_jax.cli import main; assert main(['--help']) == 0\n"
        "for command in sys.argv[1:]: assert main([command, '--help']) == 0\n"
        "assert 'jax' not in sys.modules"
    )
    words = [sys.executable, "-c", code, *COMMANDS.split()]
    text = subprocess.check_output(words, text=True, env={"FORCE_COLOR": "1"})
    assert text.isascii() and "\x1b" not in text
    assert text.count("Usage: spma-jax") == 1 + len(COMMANDS.split())


def test_fields_lists_the_configs_or_the_values_of_one(capsys):
    assert cli.main(["fields"]) == 0
    assert "\nphotos\n    Your own photos" in capsys.readouterr().out
    assert cli.main(["fields", "cifar10_shift:small"]) == 0
    text = capsys.readouterr().out
    assert "\nseeds=7,8,9\n    Each method runs once for each seed" in text
    assert "\npresets.er.replay=512\n" in text and "presets.spma_plus" not in text
