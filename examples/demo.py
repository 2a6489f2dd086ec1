"""Compress a trained ResNet-18 to 1.54 MiB, with no data of your own."""

from collections.abc import Iterator
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

import compresslib as cl
from compresslib.train.progress import progress_bar

MODEL = "timm/resnet18.tv_in1k"
OUTPUT = Path("resnet18-demo.safetensors")
# Photographs that come with scikit-image. The second group is never calibrated on.
CALIBRATION = [
    "astronaut.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "ihc.png",
    "hubble_deep_field.jpg",
    "retina.jpg",
    "grass.png",
    "gravel.png",
    "brick.png",
    "coins.png",
]
UNSEEN = ["chelsea.png", "coffee.png", "camera.png"]


def photograph(name: str) -> Image.Image:
    return Image.open(Path(skimage.data.__file__).parent / name).convert("RGB")


def crops(config: dict, batches: int = 40, batch_size: int = 25) -> Iterator[Tensor]:
    photographs = [photograph(name) for name in CALIBRATION]
    # The first three are everyday scenes, which are the most like what the network knows.
    photographs += photographs[:3] * 4
    jitter = transforms.Compose(
        [
            transforms.RandomResizedCrop(config["input_size"][1:], scale=(0.05, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.2),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    for _ in range(batches):
        picks = torch.randint(len(photographs), (batch_size,))
        yield torch.stack([jitter(photographs[pick]) for pick in picks])


def main() -> None:
    torch.manual_seed(0)
    dense = timm.create_model(f"hf-hub:{MODEL}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(dense)
    print(f"Compressing {MODEL} on crops of {len(CALIBRATION)} photographs.", flush=True)
    with progress_bar() as progress:
        cl.save(cl.compress(dense, crops(config), size="1.54MiB", progress=progress), OUTPUT)

    small = cl.load(OUTPUT)
    report = cl.report(small)
    print(report)
    before, after = report.float32_bytes / 2**20, OUTPUT.stat().st_size / 2**20
    print(f"\n{OUTPUT}: {after:.2f} MiB, from {before:.2f} MiB.\n")

    prepare, classes = timm.data.create_transform(**config), timm.data.ImageNetInfo()
    for name in UNSEEN:
        print(f"{name}, which calibration did not see:")
        for label, model in ("dense", dense), ("compressed", small):
            with torch.no_grad():
                best = model(prepare(photograph(name))[None])[0].softmax(0).topk(3)
            guesses = (
                f"{classes.index_to_description(int(index)).split(',')[0]} {chance:.0%}"
                for chance, index in zip(*best, strict=True)
            )
            print(f"  {label:<11} {', '.join(guesses)}")

    print(
        "\nA few photographs are poor calibration data. About a thousand of your own, with no "
        "labels, do much better:\n\n"
        f"  .venv/bin/compresslib compress {MODEL} --data photos/ --size 1.54MiB -o r18.safetensors"
    )


if __name__ == "__main__":
    main()
