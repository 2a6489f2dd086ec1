"""Labelled images, from class folders or a CSV file, with labels in the model's own order."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ..storage.architectures import Facts
from ..storage.extras import require
from .images import Preprocessing, find_images
from .pretrained import class_names


def _key(name: str) -> str:
    return name.strip().lower().replace("_", " ")


class Classes:
    """A model's classes, by index, by its own names or, for ImageNet, by WordNet id."""

    def __init__(self, count: int, names: Sequence[str] | None) -> None:
        self.count = count
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names or ()):
            self._indices[_key(name)].add(index)
        if count != 1000:
            return
        imagenet, own = require("timm.data").ImageNetInfo(), set(self._indices)
        usual = [imagenet.index_to_description(index, detailed=False) for index in range(count)]
        # Lists of ImageNet's names differ here and there.
        same = sum(_key(a)[:4] == _key(b)[:4] for a, b in zip(names or usual, usual, strict=False))
        for index, wordnet_id in enumerate(imagenet.label_names() if same > 0.9 * count else ()):
            for name in wordnet_id, usual[index], usual[index].split(",")[0]:
                if _key(name) not in own:
                    self._indices[_key(name)].add(index)

    @property
    def named(self) -> bool:
        return bool(self._indices)

    def find(self, label: str) -> int | None:
        if indices := self._indices.get(_key(label)):
            return min(indices) if len(indices) == 1 else None
        number = label.strip().removesuffix(".0")
        return int(number) if number.isdecimal() and int(number) < self.count else None


def classes_of(model: nn.Module, preprocessing: Preprocessing, facts: Facts) -> Classes:
    """A model that is no classifier has none."""
    count = preprocessing.check_fits(model)
    return Classes(count, (facts.get("labels") or class_names(model))[:count])


def _from_folders(root: Path, classes: Classes) -> tuple[list[Path], list[int] | None]:
    paths = find_images(root)
    loose = [path for path in paths if path.parent == root]
    if len(loose) == len(paths) or not classes.count:
        return paths, None
    if loose:
        raise ValueError(f"{loose[0]} is beside the class folders, so it has no label")
    folders = [path.relative_to(root).parts[0] for path in paths]
    names = sorted(set(folders))
    found = [classes.find(name) for name in names]
    labels = [label for label in found if label is not None]
    # A model that does not name its classes is taken to have been trained on sorted folders.
    sortable = len(names) == classes.count and not classes.named
    if len(labels) == len(names):
        if sortable and labels != sorted(labels):
            raise ValueError(
                f"the folders in {root} sort differently as numbers and as text, and either could "
                "be the model's order; list the images in a file,label CSV"
            )
    elif sortable:
        labels = list(range(len(names)))
    else:
        raise ValueError(
            f"cannot tell which of the model's {classes.count} classes the folder "
            f"{root / names[found.index(None)]} holds, among {len(names)} folders; name the "
            "folders by class index, or list the images in a file,label CSV"
        )
    by_folder = dict(zip(names, labels, strict=True))
    return paths, [by_folder[folder] for folder in folders]


def _rows(table: Path) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    try:
        lines = table.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{table} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    first = next((line for line in lines if line.strip()), "")
    reader = csv.reader(lines, delimiter=max(",;\t", key=first.count), skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(number, row) for number, row in rows if any(row)]


def _from_csv(table: Path, classes: Classes) -> tuple[list[Path], list[int] | None]:
    rows, columns = _rows(table), (0, 1)
    if rows:
        header = [cell.lower() for cell in rows[0][1]]
        if {"file", "label"} <= set(header):
            rows, columns = rows[1:], (header.index("file"), header.index("label"))
        elif not Path(header[0]).suffix:  # a header in other words
            rows = rows[1:]
    if not rows:
        raise ValueError(f"{table} lists no images")
    paths, labels = [], []
    for number, row in rows:
        place = f"{table}, line {number}"
        if len(row) <= max(columns):
            raise ValueError(f"{place}: expected a file and a label, found {row}")
        path, label = table.parent / row[columns[0]].replace("\\", "/"), row[columns[1]]
        if not path.is_file():
            raise FileNotFoundError(f"{place}: there is no file {path}")
        paths.append(path)
        if not classes.count:
            continue
        if (index := classes.find(label)) is None:
            raise ValueError(
                f"{place}: {label!r} is not an index from 0 to {classes.count - 1}, nor the name "
                "of exactly one of the model's classes"
            )
        labels.append(index)
    return paths, labels or None


def labelled_images(data: Path, classes: Classes) -> tuple[list[Path], list[int] | None]:
    """The images and their labels; a folder without subfolders has none."""
    return _from_folders(data, classes) if data.is_dir() else _from_csv(data, classes)
