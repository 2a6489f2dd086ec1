"""Where a command's model goes, and what is printed about it."""

import tempfile
from pathlib import Path

from torch import nn

from ..pipeline.report import report
from ..storage.files import save
from ..train.progress import say
from ..train.world import is_leader
from .display import show
from .evaluation import Evaluation, check_drop


def check_output(output: Path, weights: Path | None, model: str) -> None:
    if output.is_dir():
        raise IsADirectoryError(f"the output {output} is a folder; name a file")
    shards = Path(model).glob("model-*-of-*.safetensors")
    sources = weights, Path(model, "model.safetensors"), Path(model, "pytorch_model.bin"), *shards
    if output.exists() and any(
        path and path.exists() and output.samefile(path) for path in sources
    ):
        raise ValueError(f"the output {output} would overwrite the model's own weights")
    try:
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write to the folder {output.parent}: {error.strerror}") from None


def deliver(
    small: nn.Module,
    dense: nn.Module,
    output: Path,
    evaluation: Evaluation | None,
    max_drop: float | None,
    as_json: bool,
) -> None:
    """Save, evaluate and print. Of several processes, only the leader does."""
    if not is_leader():
        return
    save(small, output)
    say(f"Wrote {output}")
    if evaluation:
        results = evaluation.run(dense, small)
        show(report(small), *results, as_json=as_json)
        check_drop(results[0], max_drop)
    else:
        show(report(small), as_json=as_json)
