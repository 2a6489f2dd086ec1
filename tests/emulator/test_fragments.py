import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_fragment_layouts_are_those_of_cute(tmp_path):
    cutlass = find_spec("cutlass_library")
    if not (cutlass and shutil.which("nvcc")):
        pytest.skip("needs nvcc and the nvidia-cutlass package")
    folders = [HERE, HERE.parents[1] / "csrc", Path(cutlass.origin).parent / "source" / "include"]
    sources = [HERE / "fragments.cpp", HERE / "scheduler.cpp"]
    program = tmp_path / "fragments"
    includes = [f"-I{folder}" for folder in folders]
    subprocess.run(["nvcc", "-std=c++20", *includes, *sources, "-o", program], check=True)
    report = subprocess.run([program], check=True, capture_output=True, text=True, env={}).stdout
    instructions = ["mma.f16", "mma.bf16", "mma.b1", "wgmma", "ldmatrix", "ldmatrix.trans"]
    assert report.splitlines() == [f"{instruction} 0" for instruction in instructions]
