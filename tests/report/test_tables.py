import csv

import pytest
import scipy.stats

from spma_jax.experiment.pool import Pool
from spma_jax.experiment.report.formats import csv_text, latex_text, markdown_text
from spma_jax.experiment.report.tables import tables


def test_differences_are_paired_by_seed():
    scores = {"er": {9: 0.52, 7: 0.3, 8: 0.41, 6: 0.9}, "spma_og": {7: 0.32, 8: 0.45, 9: 0.53}}
    runs = [
        {"method": method, "variant": "", "seed": seed, "metrics": {"cka": value}, "seconds": {}}
        for method, by_seed in scores.items()
        for seed, value in by_seed.items()
    ]
    config = {"protocol": "shift", "data": {"validation": False}}
    table = tables(Pool([{"config": config, "data": {"class_names": []}}], runs, 0))["differences"]
    (row,) = csv.DictReader(table.as_files()["csv"].splitlines())
    expected = scipy.stats.ttest_rel([0.32, 0.45, 0.53], [0.3, 0.41, 0.52]).confidence_interval()
    assert (row["difference"], row["seeds"]) == ("spma_og minus er", "3")
    assert (float(row["cka_low"]), float(row["cka_high"])) == pytest.approx(expected)
    assert table.rows[1][2] == "+0.023 (\N{MINUS SIGN}0.015, +0.061), p = 0.12"


def test_text_stays_text_and_numbers_stay_numbers():
    assert csv_text([["=1+1", "@a", 'b,"c"', -0.5]]) == '\'=1+1,\'@a,"b,""c""",-0.5\r\n'
    rows = [["Name"], ["<b>|_a_ spma_og\n$x$"], ["[$x_ & 50%\\"]]
    assert markdown_text(rows).splitlines()[2] == r"| \<b\>\|\_a\_ spma_og \$x\$ |"
    assert r"{[}\$x\_ \& 50\%\textbackslash{} \\" in latex_text(rows).splitlines()
