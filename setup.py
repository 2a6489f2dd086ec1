"""Hands the native build to CMake. Metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = (ROOT if in_place else Path(self.build_lib).resolve()) / "compresslib"
        build = ROOT / "build" / "native" if in_place else Path(self.build_temp)
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DLIBRARY_DIR={package / '_lib'}"]
        # CMake remembers its tools, and each of pip's isolated builds has them in a new folder.
        options.append(f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}" if in_place else "--fresh")
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build], check=True)


setup(ext_modules=[Extension("compresslib._lib", [])], cmdclass={"build_ext": CMakeBuild})
