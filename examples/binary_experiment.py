"""What the binary examples share: train a network, ship it through a file, and count its errors."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import compresslib as cl
from compresslib.train.progress import progress_bar

Data = tuple[Tensor, Tensor]  # bytes of pixels, and labels
VARIANTS = {
    "binary": cl.binarize,
    "float": lambda model: model,
    "stochastic": lambda model: cl.binarize(model, stochastic=True),
}


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--validate",
        type=int,
        metavar="N",
        help="hold out the last N training images, and score on them in place of the test set",
    )
    parser.add_argument("--float32", action="store_true", help="for processors without bfloat16")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def arguments(description: str, **defaults: object) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    for name in "width", "epochs", "batch", "seed":
        parser.add_argument(f"--{name}", type=int, help="default: %(default)s")
    parser.add_argument("--lr", type=float, help="default: %(default)s")
    add_run_options(parser)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the models")
    parser.set_defaults(seed=0, **defaults)
    return parser.parse_args()


def scaled(pixels: Tensor) -> Tensor:
    return pixels / 127.5 - 1


def shuffled(data: Data, size: int) -> DataLoader:
    order = BatchSampler(RandomSampler(range(len(data[1]))), size, drop_last=True)
    return DataLoader(
        TensorDataset(*data),
        sampler=order,
        batch_size=None,
        collate_fn=lambda batch: (scaled(batch[0]), batch[1]),
    )


@torch.inference_mode()
def count_errors(model: nn.Module, data: Data, device: str) -> int:
    guesses = [model(scaled(part.to(device))).argmax(1).cpu() for part in data[0].split(250)]
    return int((torch.cat(guesses) != data[1]).sum())


def run(
    name: str,
    build: Callable[[], nn.Module],
    read: Callable[[str], Data],
    args: argparse.Namespace,
    **options: object,
) -> None:
    train = read("train")
    if args.validate:
        held_out = train[0][-args.validate :], train[1][-args.validate :]
        train = train[0][: -args.validate], train[1][: -args.validate]
    else:
        held_out = read("test")
    args.output.mkdir(parents=True, exist_ok=True)

    for variant in args.variants:
        torch.manual_seed(args.seed)
        model, start = VARIANTS[variant](build().to(args.device)), time.process_time()
        with progress_bar() as progress:
            cl.fit(
                model,
                shuffled(train, args.batch),
                epochs=args.epochs,
                lr=args.lr,
                autocast=None if args.float32 else torch.bfloat16,
                progress=progress,
                **options,
            )
        minutes = (time.process_time() - start) / 60
        path = args.output / f"{name}-{variant}.safetensors"
        cl.save(cl.freeze(model).eval(), path)

        errors = count_errors(cl.load(path, build().to(args.device)), held_out, args.device)
        part, count = "validation" if args.validate else "test", len(held_out[1])
        print(
            f"{variant}: {errors / count:.2%} {part} error ({errors} of {count}), "
            f"{path.stat().st_size} bytes in {path}, {minutes:.1f} CPU minutes",
            flush=True,
        )
