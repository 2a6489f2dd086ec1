"""Times compresslib beside its peers in one run, and records the hardware with the results."""

import argparse
import json
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from compresslib.ops._backends import CPU_TIER

Call = Callable[[], object]
Row = dict[str, Any]
OURS = "compresslib"
ROUNDS = 9


def _seconds(call: Call, repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def graphed(calls: Iterable[Call]) -> Call:
    """One CUDA graph of the calls: GPU time without Python's, as in a captured model."""
    calls = list(calls)
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def race(
    case: str, entrants: dict[str, Call], device: str, per: int = 1, rounds: int = ROUNDS
) -> Row:
    """Median times, taken in turns so that drift hits all alike. Each call does `per` runs."""
    round_seconds = 0.004 if device == "cuda" else 0.03
    repeats = {}
    for name, call in entrants.items():
        if (seconds := _seconds(call, 1, device)) < 1:  # a long call has warmed itself up
            seconds = min(_seconds(call, 1, device) for _ in range(2))
        repeats[name] = max(1, int(round_seconds / seconds))
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, call in entrants.items():
            times[name].append(_seconds(call, repeats[name], device) / per * 1e6)
    medians = {name: statistics.median(values) for name, values in times.items()}
    ratios = {name: value / medians[OURS] for name, value in medians.items() if name != OURS}
    peers = "".join(f"  {name} {ratio:.2f}x" for name, ratio in ratios.items())
    print(f"{case:<44} {medians[OURS]:>10.1f} us{peers}", flush=True)
    return {
        "case": case,
        "microseconds": {name: round(value, 2) for name, value in medians.items()},
        "spread": round((max(times[OURS]) - min(times[OURS])) / medians[OURS], 3),
        "peer_over_ours": {name: round(ratio, 3) for name, ratio in ratios.items()},
    }


def hardware(device: str) -> Row:
    if device == "cuda":
        return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "tier": CPU_TIER,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def main(run: Callable[..., Iterable[Row]], **positionals: str) -> None:
    """The command line of a benchmark; `run(device, *positionals)` yields its rows."""
    parser = argparse.ArgumentParser()
    for name, meaning in positionals.items():
        parser.add_argument(name, help=meaning)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="write the results here")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    results: Row = {"hardware": hardware(arguments.device), "rows": []}
    for row in run(arguments.device, *(getattr(arguments, name) for name in positionals)):
        results["rows"].append(row)
        if arguments.json:  # after each row, so that a run cut short keeps what it measured
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
