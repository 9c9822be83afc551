"""Tables, archives and photos as other tools write them."""

import json
import tarfile
import zipfile
from urllib.parse import quote

import pillow_heif
import pytest
from PIL import Image

from spma_jax import cli
from spma_jax.data.arrays import fingerprint
from spma_jax.data.readers.photos import Framing
from spma_jax.data.sources import read_images
from spma_jax.settings.run import DataSettings
from tests.photos import write_classes

NAMES = ("cat", "dóg")


def read(source, **settings):
    return read_images(DataSettings(source=str(source), **settings))


def table(root, name, lines):
    (root / name).write_text("\n".join(lines) + "\n")
    return root / name


FILES = [(f"{name}/{number:02}.png", name) for name in NAMES for number in range(4)]
SERVED = "/data/local-files/?d=home/"  # as Label Studio exports a path


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("pandas.tsv", ["\tpath\tlabel", *(f"{i}\t{p}\t{n}" for i, (p, n) in enumerate(FILES))]),
        ("titled.csv", ["My pets,", "", ",", "path,label", *map(",".join, FILES)]),
        ("a.jsonl", [json.dumps({"file_name": p, "label": n}) for p, n in FILES]),
        ("studio.csv", ["image,choice", *(f"{SERVED}{quote(p)},{n}" for p, n in FILES)]),
        (
            "spaced.csv",
            ["path,label", *(f"{p},{n}{chr(160) * (i % 2)}" for i, (p, n) in enumerate(FILES))],
        ),
    ],
)
def test_a_table_as_tools_write_it(name, lines, tmp_path):
    write_classes(tmp_path, NAMES, 4)
    clean, found = (read(each, test_share=0) for each in (tmp_path, table(tmp_path, name, lines)))
    assert (found.class_names, fingerprint(found)) == (NAMES, fingerprint(clean))


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folders_own_table_names_its_classes(name, tmp_path):
    write_classes(tmp_path, NAMES, 4)
    rows = [
        {"file_name": path, "label": "xy"[number % 2]} for number, (path, _) in enumerate(FILES)
    ]
    as_csv = ["file_name,label", *(",".join(row.values()) for row in rows)]
    table(tmp_path, name, as_csv if name.endswith("csv") else list(map(json.dumps, rows)))
    assert read(tmp_path).class_names == ("x", "y")


def zipped(path, root, rename=lambda name: name):
    with zipfile.ZipFile(path, "w") as archive:
        for name, _ in FILES:
            archive.writestr(rename(name), (root / name).read_bytes())
    return path


@pytest.mark.parametrize("name", ["windows.zip", "...zip"])
def test_a_zip_with_backslashes_or_an_odd_name(name, tmp_path):
    root = write_classes(tmp_path / "pets", NAMES, 4)
    archive = zipped(tmp_path / name, root, lambda name: name.replace("/", "\\"))
    assert fingerprint(read(archive)) == fingerprint(read(root))


def test_a_zip_in_a_local_code_page_is_refused(tmp_path):
    root = write_classes(tmp_path / "pets", NAMES, 4)
    archive = zipped(tmp_path / "a.zip", root, lambda name: name.replace("dóg", "QQQQ"))
    archive.write_bytes(archive.read_bytes().replace(b"QQQQ", "小狗".encode("gbk")))
    with pytest.raises(ValueError, match=r"not UTF-8.*labels=distinct"):
        read(archive)
    assert len(read(archive, labels="distinct").class_names) == 2


def test_a_dangling_hard_link_is_named(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("cat/0.png")
        link.type, link.linkname = tarfile.LNKTYPE, "cat/gone.png"
        archive.addfile(link)
    with pytest.raises(ValueError, match=r"cannot unpack .*a\.tar"):
        read(tmp_path / "a.tar")


def test_check_prints_no_escape_code_and_keeps_a_photo(tmp_path, capsys):
    root = write_classes(tmp_path / "pets", ["cat", "\x1b[2Jdog"], 4)
    assert cli.main(["check", str(root), f"--output={tmp_path / 'sheet.png'}"]) == 0
    assert "\x1b" not in "".join(capsys.readouterr())
    before = (photo := root / "cat/00.png").read_bytes()
    assert (cli.main(["check", str(root), f"--output={photo}"]), photo.read_bytes()) == (2, before)


@pytest.mark.parametrize("name", ["a.heic", "phone.jpg", "camera.HIF"])
def test_an_hdr_heics_white_is_white_under_any_suffix(name, tmp_path):
    paper = pillow_heif.from_pillow(Image.new("RGB", (64, 64), (148,) * 3))  # 203 nits, in PQ
    colours = dict(color_primaries=9, transfer_characteristics=16, matrix_coefficients=9)
    paper.save(tmp_path / name, save_nclx_profile=True, **colours)
    assert Framing().read(tmp_path / name, (8, 8, 3)).min() > 245
