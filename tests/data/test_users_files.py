"""Files as people have them: each gives what a clean folder gives, or an error that names it."""

import shutil
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import spma_jax
from spma_jax import cli
from spma_jax.data.arrays import fingerprint
from spma_jax.data.readers import archives
from spma_jax.data.readers.photos import Framing
from spma_jax.data.sources import read_images
from spma_jax.model.inputs import is_one_input
from spma_jax.settings.run import DataSettings
from tests import tiny
from tests.photos import picture, save, write_classes

NAMES = ("cat", "dóg")
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def read(source, **settings):
    return read_images(DataSettings(source=str(source), **settings))


def splits(root, train="train", test="test"):
    write_classes(root / train, NAMES, 4)
    write_classes(root / test, NAMES, 2, change=lambda pixels: pixels // 2)
    return root


@pytest.fixture
def clean(tmp_path):
    return splits(tmp_path / "clean")


def assert_same(source, clean):
    found = read(source)
    assert (found.class_names, fingerprint(found)) == (NAMES, fingerprint(read(clean)))


@pytest.mark.parametrize(
    "names",
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("train/train", "test/test"),
        ("trainset", "testset"),
    ],
)
def test_splits_under_other_names(names, clean, tmp_path):
    assert_same(splits(tmp_path / "data", *names), clean)


def test_splits_without_classes_are_refused_but_a_class_of_trains_is_not(tmp_path, messages):
    with pytest.raises(ValueError, match="look like splits, but have no class folders"):
        read(write_classes(tmp_path, ["train", "test"]))
    assert read(write_classes(tmp_path, ["bus"])).class_names == ("bus", "test", "train")
    assert "train and test are taken for classes" in messages.text


def test_a_folder_beside_train_that_is_not_read_is_named(tmp_path, messages):
    assert read(splits(tmp_path, test="testing")).test_origin == "held-out"
    assert "skipped the folders ['testing']" in messages.text


def test_a_test_set_may_lack_classes(clean):
    shutil.rmtree(clean / "test/cat")
    assert read(clean).test.labels.tolist() == [1, 1]


def deep(folder, *images):
    for name, values in zip(NAMES, images, strict=True):
        (folder / name).mkdir()
        for number in range(2):
            Image.fromarray(values).save(folder / name / f"{number}.tif")
    return folder


@pytest.mark.parametrize(
    ("values", "ends", "message"),
    [
        (np.float32(300 + 4000 * RAMP), (300, 4300), r"\.tif: its values run from 300 to 4300"),
        (np.float32(2 * RAMP - 1), (-1, 1), "from -1 to 1"),
        (np.float32(3 * RAMP), (0, 3), "nearly black.*pixel_range=0,3"),
        (np.float32(RAMP / 1024), (0, 1 / 1024), "nearly black.*pixel_range=0,0.00097"),
        (np.uint16(255 * RAMP), (0, 255), "nearly black.*pixel_range=0,255"),
        (np.int32(4095 * RAMP), (0, 4095), "nearly black.*pixel_range=0,4095"),
    ],
)
def test_deep_images_on_another_scale_need_their_range(values, ends, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(deep(tmp_path, values, values))
    np.testing.assert_allclose(
        read(tmp_path, pixel_range=ends).train.inputs[0, ..., 0], 255 * RAMP, atol=1
    )
    with pytest.raises(ValueError, match=r"\.tif: its values run from"):
        read(tmp_path, pixel_range=(ends[0], ends[1] / 2))


def test_hot_pixels_do_not_hide_a_dark_source(tmp_path):
    with pytest.raises(ValueError, match="half of the images have no value above 255 of 65535"):
        read(deep(tmp_path, np.uint16(255 * RAMP), np.uint16(np.where(RAMP < 1, 9, 65535))))


def test_a_model_keeps_the_scale_of_its_floats(tmp_path):
    (source := tmp_path / "data").mkdir()
    deep(source, np.float32(255 * RAMP), np.float32(100 * RAMP))
    fields = {"data.source": source, "methods": "finetune", "num_tasks": 1, "data.num_classes": 0}
    for _ in range(2):
        spma_jax.run(tiny.digits(fields), tmp_path / "run")
    model = spma_jax.export(tmp_path / "run")
    assert model.preprocess(Image.fromarray(np.float32(RAMP))).max() == 1
    assert [model.preprocess(white * RAMP).max() for white in (1, 100)] == [255, 100]
    model.save(tmp_path / "model")
    flags = [f"--data={source}", f"--output={tmp_path}/new", "--config.data.pixel_range=0,999"]
    assert cli.main(["update", str(tmp_path / "model"), *flags]) == 2


def test_arrays_take_a_range_and_name_what_is_not_read(tmp_path, messages):
    images = np.uint16(4095 * np.stack([RAMP] * 4))
    np.savez(tmp_path / "a.npz", x_train=images, y_train=[0, 0, 1, 1], X_val=images)
    found = read(tmp_path / "a.npz", pixel_range=(0, 4095)).train.inputs[0, ..., 0]
    np.testing.assert_allclose(found, 255 * RAMP, atol=1)
    assert "skipped the arrays ['X_val']" in messages.text


def test_colour_in_16_bits_is_read_only_at_its_full_range(tmp_path):
    def write(white):
        rows = np.repeat(white * RAMP, 3, 1).astype(">u2")
        pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
        parts = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"
        chunks = (struct.pack(f">I{len(p)}sI", len(p) - 4, p, zlib.crc32(p)) for p in parts)
        content = b"".join([b"\x89PNG\r\n\x1a\n", *chunks])
        for name in NAMES:
            (tmp_path / f"{white}/{name}").mkdir(parents=True)
            (tmp_path / f"{white}/{name}/0.png").write_bytes(content)
        return tmp_path / str(white)

    np.testing.assert_allclose(read(write(65535)).train.inputs[0, ..., 0], 255 * RAMP, atol=1)
    with pytest.raises(ValueError, match=r"nearly black.*Save such images with 8 bits"):
        read(faint := write(255))
    with pytest.raises(ValueError, match="cannot apply to 16-bit colour"):
        read(faint, pixel_range=(0, 255))


def test_floats_on_two_scales_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has floats up to 1, but"):
        read(deep(tmp_path, np.float32(RAMP), np.float32(200 * RAMP)))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_turned_photos_keep_their_upright_size(suffix, tmp_path):
    upright, exif = picture("cat", 0, (16, 8)), Image.Exif()
    exif[0x0112] = 6
    for name in NAMES:
        (tmp_path / name).mkdir()
        Image.fromarray(np.rot90(upright)).save(tmp_path / name / f"0.{suffix}", exif=exif)
    np.testing.assert_array_equal(read(tmp_path).train.inputs[0], upright)


def test_a_turned_heic_photo(tmp_path):
    upright, exif = (
        np.uint8(np.linspace(0, 255, 128)[:, None, None] * np.ones((64, 3))),
        Image.Exif(),
    )
    exif[0x0112] = 6
    turned = pillow_heif.from_bytes("RGB", (128, 64), np.rot90(upright).tobytes())
    turned.save(tmp_path / "a.HEIC", quality=95, exif=exif.tobytes())
    assert np.abs(np.int32(Framing().read(tmp_path / "a.HEIC", upright.shape)) - upright).mean() < 3


@pytest.mark.parametrize(
    ("shape", "expected", "is_one"),
    [
        *(
            ((16, 16, 4), (8, 8, 3), True),
            ((3, 16, 16), (8, 8, 3), True),
            ((9, 9), (8, 8, 1), True),
        ),
        *(
            ((3, 8, 8), (8, 8, 1), False),
            ((5, 4, 4), (4, 4, 1), False),
            ((2, 8, 8, 3), (8, 8, 3), False),
        ),
        *(((6,), (6,), True), ((2, 6), (6,), False)),
    ],
)
def test_an_array_is_one_image_or_a_stack(shape, expected, is_one):
    assert is_one_input(shape, expected) == is_one


def test_a_mean_on_the_byte_scale_is_refused(clean):
    with pytest.raises(ValueError, match="divide them by 255"):
        read(clean, mean=(123.7, 116.3, 103.5), std=(58.4,))


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("sep=;\r\nfilepaths;labels;set\r\n", "{split}/{name}/{number}.png;{name};{split}\r\n"),
        ("path,label,split\n", "{split}/{name}/{number}.png,{name},{split}\n"),
        (
            "\ufeffSplit;File Name;Class\r\n;;\r\n",
            "{split};{split}\\{name}\\{number}.png; {name}\r\n\r\n",
        ),
        ("id\timage\tspecies\tset\n", '7\t"C:\\Me\\{split}\\{name}\\{number}"\t{name}\t{split}\n'),
    ],
)
def test_a_table_gives_what_its_folder_does(heading, row, clean):
    paths = (path.with_suffix("").parts[-3:] for path in sorted(clean.glob("*/*/*")))
    rows = [row.format(split=split, name=name, number=number) for split, name, number in paths]
    (clean / "labels.csv").write_bytes("".join([heading, *rows]).encode())
    assert_same(clean / "labels.csv", clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", r"one column such as 'path', but has \['a', 'b'\]"),
        ("path,label,class\n1,2,3", "one column such as 'label'"),
        ("path,label\n00.png,cat", "00.png, which could be"),
        ("path,label\ngone.png,cat", "gone.png, not found"),
        ("path,label\ntrain/cat/00.png,", "an empty cell"),
        ("path,label\ntrain/cat/00.png,a\ntrain/cat/00,b", "twice"),
        ("path,label,split\ntrain/cat/00.png,a,fold1", "must be train and perhaps test"),
    ],
)
def test_an_unclear_table_is_refused(text, message, clean):
    (clean / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(clean / "labels.csv")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_what_its_folder_does(kind, clean, tmp_path, monkeypatch):
    assert_same(archive := shutil.make_archive(tmp_path / "data", kind, tmp_path, "clean"), clean)
    copy = shutil.copy(archive, archive.replace("data.", "copy."))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Unpack it yourself"):
        patch.setattr(archives, "MAX_BYTES", 100)
        read(copy)
    with open(copy, "r+b") as file:
        file.truncate(300)
    with pytest.raises(ValueError, match="cannot unpack"):
        read(copy)


def test_medmnists_keys_and_arrays_with_no_test_set(clean, tmp_path):
    train, test = read(clean).train, read(clean).test
    arrays = {"train_images": train.inputs, "train_labels": train.labels[:, None]}
    np.savez(tmp_path / "alone.npz", **arrays)
    np.savez(tmp_path / "med.npz", **arrays, test_images=test.inputs, test_labels=test.labels)
    assert fingerprint(read(tmp_path / "med.npz")) == fingerprint(read(clean))
    alone = read(tmp_path / "alone.npz")
    assert (len(alone.train.labels), alone.test.labels.tolist()) == (6, [0, 1])


def test_check_names_classes_and_duplicates_and_draws_them(clean, tmp_path, capsys):
    save(clean / "test/dóg/copy.png", picture("cat", 1))
    assert cli.main(["check", str(clean), f"--output={tmp_path}/sheet.png"]) == 0
    text = capsys.readouterr().out
    assert "cat 4, dóg 4\nInputs of 8x8x3. Scored on 5 (the source's test set)" in text
    assert f"01.png (train, cat) = {clean}/test/dóg/copy.png (test, dóg)" in text
    assert Image.open(tmp_path / "sheet.png").size == (960, 228)


def test_the_contact_sheet_shows_all_of_a_tall_image(tmp_path):
    tall = np.zeros((32, 8, 3), np.uint8)
    tall[:4, :, 0] = 255
    for name in NAMES:
        save(tmp_path / "data" / name / "0.png", tall)
    flags = f"--output={tmp_path}/sheet.png", "--config.data.pixel_range=0,9"
    assert cli.main(["check", f"{tmp_path}/data", *flags]) == 0
    assert Image.open(tmp_path / "sheet.png").getpixel((5, 20)) == (255, 0, 0)
