import numpy as np
import pytest
from PIL import Image

from compresslib.cli.images import Preprocessing, find_images, read_image
from compresslib.cli.labels import Classes, labelled_images

GRADIENT = np.tile(np.arange(0, 240, 6, dtype=np.uint8), (24, 1))
UPRIGHT = Image.fromarray(GRADIENT).convert("RGB")


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    UPRIGHT.rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=95)


WRITERS = {
    "grey.png": lambda path: UPRIGHT.convert("L").save(path),
    "deep.png": lambda path: Image.fromarray(GRADIENT.astype(np.uint16) * 257).save(path),
    "cmyk.jpg": lambda path: UPRIGHT.convert("CMYK").save(path, quality=95),
    "rgba.png": lambda path: UPRIGHT.convert("RGBA").save(path),
    "palette.gif": UPRIGHT.save,
    "rotated.jpg": rotated,
    "really-png.JPEG": lambda path: UPRIGHT.save(path, "PNG"),
}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        UPRIGHT.save(folder / name, "PNG")


@pytest.mark.parametrize("name", WRITERS)
def test_reads_like_any_other_image(name, tmp_path):
    WRITERS[name](tmp_path / name)
    prepare = Preprocessing(input_size=(3, 16, 16))
    (found,) = find_images(tmp_path)
    assert (prepare(read_image(found)) - prepare(UPRIGHT)).abs().max() < 0.06


def test_nested_folders_without_clutter_or_loops(tmp_path):
    touch(
        tmp_path,
        "a/b/one.PNG",
        "two.jpg",
        "._two.jpg",
        "__MACOSX/x.jpg",
        ".cache/y.jpg",
        ".DS_Store",
    )
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/b/one.PNG", tmp_path / "two.jpg"]


def test_an_unreadable_image_is_named(tmp_path):
    UPRIGHT.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-60])
    with pytest.raises(ValueError, match=r"cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


@pytest.mark.parametrize(
    ("folders", "classes", "labels"),
    [
        (["n01443537", "n15075141"], Classes(1000, None), [1, 999]),
        (["Goldfish", "tabby"], Classes(1000, None), [1, 281]),
        (["cat", "dog"], Classes(3, ["dog", "bird", "cat"]), [2, 0]),
        (["10", "2"], Classes(20, None), [10, 2]),
        (["cat", "dog"], Classes(2, None), [0, 1]),
    ],
)
def test_labels_follow_the_models_classes(folders, classes, labels, tmp_path):
    touch(tmp_path, *(f"{folder}/x.png" for folder in folders))
    assert labelled_images(tmp_path, classes)[1] == labels


@pytest.mark.parametrize(
    ("folders", "count", "message"),
    [
        (["cat", "dog"], 3, "cannot tell which"),
        (range(11), 11, "sort differently"),
        (["0", "."], 2, "no label"),
    ],
)
def test_labels_that_cannot_be_known(folders, count, message, tmp_path):
    touch(tmp_path, *(f"{folder}/x.png" for folder in folders))
    with pytest.raises(ValueError, match=message):
        labelled_images(tmp_path, Classes(count, None))


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nv/a.png,3\nv/b.png,0",
        "v/a.png,3\nv/b.png,0\n",
        "\ufeffFile;Label\r\nv\\a.png;3\r\n\r\nv\\b.png;0\r\n;\r\n",
        '"label", "file"\n3.0, "v/a.png"\n0 , v/b.png \n',
        "image\tclass\nv/a.png\t3\nv/b.png\t0\n",
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    touch(tmp_path, "v/a.png", "v/b.png")
    (tmp_path / "val.csv").write_bytes(text.encode())
    expected = [tmp_path / "v/a.png", tmp_path / "v/b.png"], [3, 0]
    assert labelled_images(tmp_path / "val.csv", Classes(5, None)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,5", "line 1: '5' is not an index"),
        (b"a.png,1\nb.png,1", "line 2: there is no file"),
        (b"a.png", "expected a file and a label"),
        (b"file,label\n", "lists no images"),
        ("a.png,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_csv_faults_are_named(content, message, tmp_path):
    touch(tmp_path, "a.png")
    (tmp_path / "val.csv").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=message):
        labelled_images(tmp_path / "val.csv", Classes(5, None))
