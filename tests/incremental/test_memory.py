"""Sums that could not fit are refused before any work."""

import pytest

import spma_jax
from spma_jax.system import memory
from tests import rows


@pytest.mark.parametrize(
    ("method", "sizes", "dim", "advice"),
    [
        ("lda", [10] * 2, 30_000, "methods=ncm"),
        ("lda", [2] * 2, 100_000, "methods=ncm"),
        ("fecam", [2] * 50, 2048, "methods=lda"),
        ("ranpac@width=30000", [10] * 2, 8, "presets.ranpac.width"),
    ],
)
@pytest.mark.slow
def test_the_refusal_names_the_setting_that_would_help(
    method, sizes, dim, advice, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "host_memory", lambda: 8 * 10**9)
    source = rows.saved(tmp_path / "rows.npz", *rows.drawn(sizes, dim=dim))
    with pytest.raises(ValueError, match=f"needs .* memory.*{advice}"):
        spma_jax.run(rows.config(source, (method,)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_own_cgroup_limits_it(own, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n{own}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.host_memory() == 1_000_000
