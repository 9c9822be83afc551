import pytest

from benchmarks import reproduce
from spma_jax.experiment.report.tables import results_table
from tests import tiny


def test_reproduce_stops_resumes_and_rewrites_only_what_finished(
    tmp_path, monkeypatch, one_device, any_fields
):
    page = tmp_path / "page.md"
    page.write_text("# Results\n\n## SPMA on CIFAR-10\n\nOlder.\n\n## GATF\n\nKept.\n")
    before = page.read_text()
    fields = tiny.RIBBON | {"model.backbone": "mlp", "seeds": "7,8"}
    flags = [f"--runs={tmp_path}", f"--page={page}", "--source=cifar10=ribbon", "--only=cifar10"]
    flags += [f"--config.{path}={value}" for path, value in fields.items()]

    tiny.signal_after(monkeypatch, 2 * tiny.STEPS + 1)
    assert reproduce.main(flags) == 75
    assert "| spma   | 1 " in page.read_text()

    assert reproduce.main(flags) == 0
    seeds = tiny.metrics(tmp_path / "cifar10").values()
    table = results_table([{"method": "spma", "variant": "", "metrics": m} for m in seeds])
    head, _, rest = page.read_text().partition("## GATF")
    assert len(seeds) == 2
    assert table in head
    assert "--config.model.width=16" in head
    assert rest == before.partition("## GATF")[2]

    finished = page.read_text()
    assert reproduce.main([*flags, "--config.epochs=9"]) == 2
    assert page.read_text() == finished


def test_a_source_for_no_experiment_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        reproduce.main([f"--runs={tmp_path}", "--source=cifar=a.npz"])
    assert "'cifar'" in capsys.readouterr().err
