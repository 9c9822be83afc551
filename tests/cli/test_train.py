import os
import subprocess
import sys

import pytest

import spma_jax
from spma_jax import cli
from spma_jax.experiment.config.loading import override, to_settings
from spma_jax.experiment.report.tables import results_table
from tests import tiny


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.epoch=3", "Did you mean 'epochs'?"),
        ("--config.model.widht=3", "Did you mean 'model.width'?"),
        ("--config.methods=er,spma-og", "Did you mean 'spma_og'?"),
        ("--config.methods=", "methods must be one or more values"),
        ("--config.seeds=7,7", "no repeats"),
        ("--config.seeds=-1", "seeds must be between 0 and"),
        ("--config.epochs=0", "epochs must be at least 1"),
        ("--config.epochs=1.5", "epochs must be a valid integer"),
        ("--config.epochs", "needs a value"),
        ("--config.learning_rate=nan", "learning_rate must be a finite number"),
        ("--config.data.flip=maybe", "data.flip must be a valid boolean"),
        ("--config.batch_size=15", "batch_size is 15, which 2 devices cannot share"),
        ("--config.anchors.batch_size=7", "anchors.batch_size is 7"),
        ("--config.presets.spma.replay=0", "anchor needs exemplars"),
        ("--config.teacher_holdout=0.01", "holds out no image"),
        ("--config.model.factory=net.py", "must be FILE.py:NAME"),
        ("--config.model.pretrained=resnet.pth", "is a pickle"),
        ("--config.data.source=missing.npz", "'missing.npz' does not exist"),
        ("--config.data.source=cifar10", "must be tfds:NAME"),
        ("--config=configs/missing.py", "'configs/missing.py' does not exist"),
        ("--config=cifar_shift", "Did you mean 'cifar10_shift'?"),
        ("--config=cifar10_shift:smal", "unknown variant 'smal'"),
        ("--config=cifar10_shift:small,medium", "do not combine"),
        ("--config=ribbon_shift:small", "it has no variants"),
        ("--workdir=README.md", "cannot use README.md as a workdir"),
        ("--workdir=README.md://run", "must be a local or mounted folder"),
        ("--config.data.source=~nobody-here/a.npz", "does not exist"),
        ("--epochs=3", "unknown argument '--epochs=3'"),
    ],
)
def test_a_mistake_exits_2_with_one_line_and_writes_nothing(flag, message, tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path / "run"), flag]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_a_mistake_in_a_preset_names_its_method(tmp_path):
    config = tiny.config({"methods": "plain_ft,spma", "presets.spma.replay": 0})
    with pytest.raises(ValueError, match=r"\bspma\b"):
        spma_jax.run(config, tmp_path)


@pytest.mark.slow
def test_prints_the_table_of_a_run(tmp_path, capsys):
    assert cli.main(["train", *tiny.flags(tmp_path), "--config.seeds", "7,8"]) == 0
    heading, _, row = capsys.readouterr().out.splitlines()
    cells = dict(
        zip(*([c.strip() for c in line.split("|")] for line in (heading, row)), strict=True)
    )
    first, second = (scores["cka"] for scores in tiny.metrics(tmp_path).values())
    assert (cells["Method"], cells["Seeds"]) == ("spma", "2")
    assert cells["CKA"] == f"{(first + second) / 2:.3f} ± {abs(first - second) / 2**0.5:.3f}"


INTERRUPTED_WHILE_JAX_LOADS = """
import os, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "jax":
        try:
            os.kill(os.getpid(), signal.SIGINT)
        except KeyboardInterrupt:
            pass  # as JAX's garbage-collection callback does

sys.addaudithook(interrupt)
from spma_jax import cli
sys.exit(cli.main(sys.argv[1:]))
"""


def test_ctrl_c_during_start_up_stops_the_command(tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_WHILE_JAX_LOADS, "train", *tiny.flags(tmp_path)]
    assert subprocess.run(command).returncode == 75


def test_one_seed_has_no_spread():
    table = results_table([{"method": "er", "variant": "", "metrics": {"cka": 0.5}}])
    assert table.splitlines()[-1] == "| er     | 1     | 0.500 |"


@pytest.mark.parametrize("text", ["(7,8)", "7,8", "[7, 8]", "(7, 8,)"])
def test_tuples_as_people_type_them(text):
    config = spma_jax.get_config("ribbon_shift")
    override(config, "seeds", text)
    assert config.seeds == (7, 8)


def test_a_users_config_file_needs_only_what_it_changes(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from ml_collections import ConfigDict\n"
        "def get_config(variant):\n"
        "    model = dict(width=int(variant))\n"
        "    return ConfigDict(dict(protocol='shift', weight_decay=0, model=model))\n"
    )
    config = spma_jax.get_config(f"{path}:12")
    config.weight_decay = 0.1
    settings = to_settings(config)
    assert (settings.model.width, settings.model.feature_dim, settings.weight_decay) == (
        12,
        128,
        0.1,
    )
    with pytest.raises(AttributeError, match="locked"):
        config.weight_decy = 0.1


def test_the_cifar_config_is_the_papers():
    config = spma_jax.get_config("cifar10_shift")
    assert (config.data.source, config.model.width, config.seeds) == ("tfds:cifar10", 64, (7,))
    assert (config.teacher_epochs, config.epochs) == (10, 5)
    assert (config.batch_size, config.anchors.batch_size) == (256, 96)
    assert [config.presets[name].replay for name in config.methods] == [0, 256, 512, 512]


@pytest.mark.slow
def test_the_command_keeps_compiled_code_in_the_users_cache(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, "launch.py", *tiny.flags(tmp_path / "run", {"methods": "plain_ft"})]
    subprocess.run(command, env=environment, check=True)
    assert list(tmp_path.glob("spma_jax/compiled/*train_step*"))
