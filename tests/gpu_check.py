"""Builds for this machine's GPU, then tests, sanitizes and benchmarks every kernel on it.

Needs no network. A step that fails or runs out of time does not stop the others.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
FAMILIES = sorted(
    path.stem
    for path in (ROOT / "csrc/api").glob("*.h")
    if (ROOT / f"csrc/cuda/{path.stem}.cu").exists()
)
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"]
# Seconds. The benchmarks get what the other stages leave of 8 minutes.
BUILD_LIMIT, CHECK_LIMIT = 200, 130
DEADLINE = time.monotonic() + 470


def step(folder, name, command, limit, **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"} | environment
    log, start = folder / f"{name}.log", time.monotonic()
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            status = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status = "timed out"
        except FileNotFoundError:
            status = f"{command[0]} is missing"
    seconds = round(time.monotonic() - start, 1)
    tail = log.read_text(errors="replace").splitlines()[-2 if status == "passed" else -30 :]
    print(f"{name}: {status} in {seconds} s", *tail, sep="\n    ", flush=True)
    return {"name": name, "status": status, "seconds": seconds, "tail": tail}


def build(folder, architecture):
    tree = ROOT / "build/gpu-check"
    configure = ["cmake", "-G", "Ninja", "-B", tree, f"-DPython_EXECUTABLE={sys.executable}"]
    configure += ["-DCOMPRESSLIB_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architecture}"]
    return [
        step(folder, "configure", configure, 0.15 * BUILD_LIMIT),
        step(folder, "build", ["cmake", "--build", tree], 0.85 * BUILD_LIMIT),
    ]


def checks(folder, on_gpu):
    """Side by side, since none of them is timed."""
    marked = "gpu" if on_gpu else "not slow"
    jobs = [("doctor", [sys.executable, "-m", "compresslib", "doctor"], {})]
    jobs.append(
        ("test-models", [*PYTEST, "-m", marked, "tests/nn", "tests/pipeline", "tests/train"], {})
    )
    for family in FAMILIES:
        tests = sorted(map(str, (ROOT / "tests/kernels").glob(f"test_{family}*.py")))
        jobs.append((f"test-{family}", [*PYTEST, "-m", marked, *tests], {}))
        # Without torch's cache each tensor is its own allocation, whose ends memcheck can see.
        # Graph capture needs that cache.
        quick = [*PYTEST, "-m", f"{marked} and not slow", "-k", "not graph", *tests]
        for tool in ("memcheck", "racecheck") if on_gpu else ():
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            sanitizer += ["--kernel-name", "kns=compresslib"]
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
            jobs.append((f"{tool}-{family}", sanitizer + quick, uncached))
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(
            pool.map(
                lambda job: step(folder, *job[:2], CHECK_LIMIT, OMP_NUM_THREADS="1", **job[2]), jobs
            )
        )


def benchmarks(folder, device):
    steps, results = [], {}
    for done, family in enumerate(FAMILIES):
        output = folder / f"{family}-{device}.json"
        output.unlink(missing_ok=True)
        command = [sys.executable, f"benchmarks/{family}.py", "--device", device, "--json", output]
        limit = (DEADLINE - time.monotonic()) / (len(FAMILIES) - done)
        steps.append(step(folder, f"benchmark-{family}", command, limit))
        if output.exists():
            results[family] = json.loads(output.read_text())
    return steps, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check-results")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: build for sm_90, and run on the CPU"
    )
    arguments = parser.parse_args()
    packages = "torch", "numpy", "safetensors", "rich", "typer", "pytest", "hypothesis"
    missing = [name for name in packages if not find_spec(name)]
    missing += [name for name in ("cmake", "ninja", "nvcc") if not shutil.which(name)]
    if missing:
        sys.exit(f"gpu-check installs nothing, and needs: {', '.join(missing)}")
    import torch

    on_gpu = not arguments.rehearse
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU; `make gpu-check ARGS=--rehearse` runs what it can without one")
    folder = arguments.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    # Not "native", which would leave out Hopper's own instructions.
    major, minor = torch.cuda.get_device_capability() if on_gpu else (9, 0)
    steps, results = build(folder, f"{major}{minor}-real"), {}
    if all(done["status"] == "passed" for done in steps):
        steps += checks(folder, on_gpu)
        timed, results = benchmarks(folder, "cuda" if on_gpu else "cpu")
        steps += timed
    passed = all(done["status"] == "passed" for done in steps)
    gpu = torch.cuda.get_device_name() if on_gpu else None
    summary = {"gpu": gpu, "torch": torch.__version__, "passed": passed, "steps": steps}
    not_run = summary["not_run"] = (
        [] if find_spec("greenlet") else ["compress, which needs greenlet"]
    )
    (folder / "results.json").write_text(json.dumps(summary | {"benchmarks": results}, indent=1))
    if not_run:
        print(f"Not run: {not_run[0]}")
    print(f"{'Passed' if passed else 'FAILED'}; see {folder / 'results.json'}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
