import os
import shutil
import unicodedata

import numpy as np
import pytest
import scipy.io

from spma_jax import cli
from spma_jax.data.arrays import fingerprint
from spma_jax.data.readers import photos
from spma_jax.data.sources import read_images, read_more
from spma_jax.settings.run import DataSettings
from tests import tiny
from tests.photos import picture, save, write_classes

NAMES = ("n01", "n02", "n03")
# The split, class and number of each image.
FILES = [(s, name, n) for s, n in (("train", 0), ("train", 1), ("val", 2)) for name in NAMES]
VAL = [name for split, name, _ in FILES if split == "val"]


def read(folder, **settings):
    return read_images(DataSettings(str(folder), **settings))


def write(root, place):
    for split, name, number in FILES:
        save(root / place(split, name, number), picture(name, number))
    return root


def plain(root):
    return write(root, lambda split, name, number: f"{split}/{name}/{number}.png")


def untidy(root):
    write(root, lambda s, name, n: f"my set/{dict(train='Train', val='TEST')[s]}/{name}/é {n}.JPEG")
    for junk in ("Train/.DS_Store", "Train/n01/._0.png", "Train/n01/Thumbs.db", "TEST/a.txt"):
        (root / "my set" / junk).write_text("junk")
    save(root / "my set/Train/.ipynb_checkpoints/0.png", picture("", 0))
    (root / "__MACOSX").mkdir()
    (root / "my set/Train/n02/again").symlink_to(".")


def tiny_imagenet(root):
    write(
        root,
        lambda s, name, n: (
            f"val/images/{name}.JPEG" if s == "val" else f"{s}/{name}/images/{n}.JPEG"
        ),
    )
    save(root / "test/images/0.JPEG", picture("", 0))
    (root / "val/val_annotations.txt").write_text("".join(f"{n}.JPEG\t{n}\t0\r\n" for n in VAL))


def cub(root):
    write(root, lambda split, name, number: f"images/{name}/{number}.jpg")
    rows = list(enumerate(FILES, 1))
    (root / "images.txt").write_text("".join(f"{i} {name}/{n}.jpg\n" for i, (_, name, n) in rows))
    flags = "".join(f"{i} {int(split == 'train')}\n" for i, (split, _, _) in rows)
    (root / "train_test_split.txt").write_text(flags)


def flat_imagenet(root):
    def place(split, name, number):
        flat = f"val/ILSVRC2012_val_{VAL.index(name) + 1:08}.JPEG"
        return flat if split == "val" else f"train/{name}/{number}.JPEG"

    write(root, place)


def imagenet_with_devkit(root):
    flat_imagenet(root)
    (devkit := root / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O")]
    synsets = np.array([[(3 - i, name)] for i, name in enumerate(VAL)], fields)
    scipy.io.savemat(devkit / "meta.mat", {"synsets": synsets})
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text("3\n2\n1\n")


def imagenet_from_kaggle(root):
    flat_imagenet(root / "ILSVRC/Data/CLS-LOC")
    rows = "".join(f"ILSVRC2012_val_{i:08},{name} 1 2 3 4\n" for i, name in enumerate(VAL, 1))
    (root / "LOC_val_solution.csv").write_text(f"ImageId,PredictionString\n{rows}")


@pytest.mark.parametrize(
    "layout", [plain, untidy, tiny_imagenet, cub, imagenet_with_devkit, imagenet_from_kaggle]
)
def test_each_layout_gives_the_same_data(layout, tmp_path):
    layout(tmp_path)
    domain = read(tmp_path)
    assert domain.class_names == NAMES
    for split, numbers in ((domain.train, (0, 1)), (domain.test, (2,))):
        np.testing.assert_array_equal(split.inputs, [picture(c, n) for c in NAMES for n in numbers])
        np.testing.assert_array_equal(split.labels, np.repeat(range(3), len(numbers)))


def test_other_files_are_counted(tmp_path, messages):
    untidy(tmp_path)
    read(tmp_path)
    assert "skipped 5 files (3 hidden, 1 .db, 1 outside any class)" in messages.text


def test_class_folders_alone_get_a_seeded_hold_out(tmp_path):
    write_classes(tmp_path, NAMES)
    domain = read(tmp_path)
    assert np.bincount(domain.test.labels).tolist() == [2, 2, 2]
    assert len({image.tobytes() for image in (*domain.train.inputs, *domain.test.inputs)}) == 30
    assert fingerprint(read(tmp_path)) == fingerprint(domain)
    assert fingerprint(read(tmp_path, split_seed=1)) != fingerprint(domain)


def test_the_hold_out_stays_when_a_class_is_added_even_one_named_train(tmp_path):
    before = read(write_classes(tmp_path / "unpacked", NAMES).parent).test.inputs
    write_classes(tmp_path / "unpacked", ["bus", "train"])
    domain = read(tmp_path)
    assert domain.class_names == ("bus", *NAMES, "train")
    np.testing.assert_array_equal(domain.test.inputs[2:-2], before)


def test_a_lone_folder_is_an_archive_unless_it_is_in_train(tmp_path, messages):
    write_classes(tmp_path / "train/sparrow", ["2023", "2024"])
    assert read_more(str(tmp_path), DataSettings(), (8, 8, 3)).class_names == ("sparrow",)
    assert read(tmp_path / "train").class_names == ("2023", "2024")
    assert "taking sparrow for the data set" in messages.text


def test_both_spellings_of_an_accent_are_one_class(tmp_path):
    for split, form in (("train", "NFC"), ("test", "NFD")):
        write_classes(tmp_path / split, [unicodedata.normalize(form, "café"), "猫 2"], 1)
    assert read(tmp_path).class_names == ("café", "猫 2")


def test_mixed_sizes_take_the_stems_size_or_image_size(tmp_path):
    save(plain(tmp_path) / "val/n03/wide.png", picture("n03", 0, (20, 50)))
    assert read(tmp_path).input_shape == (32, 32, 3)
    assert read(tmp_path, image_size=14).input_shape == (14, 14, 3)
    for fit, side in (("pad", 14), ("crop", 16)):
        assert read(tmp_path, image_size=14, min_crop_area=0.5, fit=fit).input_shape == (
            side,
            side,
            3,
        )


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    streamed, decoded, decode = read(plain(tmp_path), stream_above_gb=0), [], photos.Framing.pixels
    monkeypatch.setattr(photos.Framing, "pixels", lambda *a: decoded.append(a) or decode(*a))
    before = fingerprint(read(tmp_path))
    assert not decoded
    path = tmp_path / "train/n01/0.png"
    stat = path.stat()
    shutil.copy(tmp_path / "train/n02/0.png", path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(read(tmp_path).train.inputs[0], picture("n02", 0))
    assert fingerprint(streamed) == before


def test_only_the_papers_classes_are_decoded(tmp_path):
    (plain(tmp_path) / "train/n02/0.png").write_text("never read")
    domain = read(tmp_path, paper_classes=("n03", "n01"))
    assert domain.class_names == ("n01", "n03")
    np.testing.assert_array_equal(domain.test.inputs[1], picture("n03", 2))


def cut_off(root):
    path = root / "train/n02/1.png"
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train").rename(root / "Day1"), "name the folders above them"),
        (cut_off, "train/n02/1.png: image file is truncated"),
        (lambda root: (root / "train/n04").mkdir(), "train/n04 holds no image"),
        (lambda root: shutil.rmtree(root / "train/n03"), "['n03'] are in only the test set"),
        (lambda root: [shutil.rmtree(root / "val" / n) for n in NAMES], "val has no class folders"),
        (
            lambda root: [shutil.rmtree(root / n) for n in ("train", "val")],
            "a folder of images for",
        ),
    ],
)
def test_a_bad_folder_exits_2_by_name(spoil, message, tmp_path, capsys):
    spoil(plain(tmp_path / "data"))
    flags = tiny.flags(tmp_path / "run", {"data.source": tmp_path / "data"})
    assert cli.main(["train", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_class_of_one_photo_keeps_it_for_training(tmp_path):
    write_classes(tmp_path, ["many"], 5)
    write_classes(tmp_path, ["one"], 1)
    domain = read_images(DataSettings(source=str(tmp_path)))
    assert (domain.train.labels.tolist(), domain.test.labels.tolist()) == ([0, 0, 0, 0, 1], [0])
