"""Hinton's experiment: a small perceptron learns more from a teacher than from the labels.

The folder holds MNIST's four files as they are published, such as train-images-idx3-ubyte.gz.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from binary_experiment import add_run_options
from binary_mnist import read
from torch import Tensor, nn
from torch.nn import functional as F

import compresslib as cl

BATCH, JITTER, WITHHELD = 250, 2, 3


def perceptron(width: int, dropout: float = 0.0) -> nn.Module:
    model = nn.Sequential(nn.Flatten(), nn.Dropout(dropout / 2))
    for inputs in 784, width:
        model.extend([nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(dropout)])
    return model.append(nn.Linear(width, 10))


class Shuffled:
    """Batches in a new order each epoch, with each image moved by up to `jitter` pixels."""

    def __init__(self, images: Tensor, labels: Tensor, jitter: int = 0) -> None:
        self._views = F.pad(images, [jitter] * 4).unfold(1, 28, 1).unfold(2, 28, 1)
        self._labels, self._offsets = labels, 2 * jitter + 1

    def __len__(self) -> int:
        return -(-len(self._labels) // BATCH)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for chosen in torch.randperm(len(self._labels)).split(BATCH):
            down, across = torch.randint(self._offsets, (2, len(chosen)))
            yield self._views[chosen, down, across], self._labels[chosen]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=80)
    parser.add_argument("--widths", type=int, nargs=2, default=(1200, 800), help="teacher, student")
    parser.add_argument("--temperature", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    add_run_options(parser)
    return parser.parse_args()


def main() -> None:
    args = arguments()
    train, test = (read(args.folder, part) for part in ("train", "test"))
    if args.validate:
        train, test = zip(*(each.tensor_split([-args.validate]) for each in train), strict=True)
    (images, labels), (test_images, answers) = (
        (pixels.view(-1, 28, 28) / 255, classes) for pixels, classes in (train, test)
    )
    autocast = None if args.float32 else torch.bfloat16
    options = {"epochs": args.epochs, "autocast": autocast, "progress": True}

    def fresh(width: int, dropout: float = 0.0) -> nn.Module:
        torch.manual_seed(args.seed)
        return perceptron(width, dropout).to(args.device)

    @torch.no_grad()
    def score(name: str, model: nn.Module) -> int:
        wrong = model.eval()(test_images.to(args.device)).argmax(1).cpu() != answers
        among = wrong[answers == WITHHELD]
        print(
            f"{name}: {wrong.sum()} errors of {len(wrong)}, "
            f"{among.sum()} of them on the {len(among)} {WITHHELD}s",
            flush=True,
        )
        return int(wrong.sum())

    def distilled(kept: Tensor) -> nn.Module:
        student, batches = fresh(args.widths[1]), Shuffled(images[kept], labels[kept])
        # Nothing is held out, so that it sees the same images as the student alone.
        soft = {"temperature": args.temperature, "hold_out": False}
        cl.distill(student, teacher, batches, **soft, **options, **rates)
        return student

    teacher, rates = fresh(args.widths[0], dropout=0.2), {"lr": 5e-3, "weight_decay": 0.1}
    cl.fit(teacher, Shuffled(images, labels, JITTER), lr=1e-3, weight_decay=0.1, **options)
    best = score("teacher", teacher)
    cl.fit(alone := fresh(args.widths[1]), Shuffled(images, labels), **options, **rates)
    worst = score("student alone", alone)
    errors = score("student distilled", distilled(labels >= 0))
    if worst > best:
        print(f"distillation closes {(worst - errors) / (worst - best):.0%} of the gap")
    score(f"student distilled with no {WITHHELD}s", distilled(labels != WITHHELD))


if __name__ == "__main__":
    main()
