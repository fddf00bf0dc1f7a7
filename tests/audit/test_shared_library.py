import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from pytest_vmapguard.cli import main
from pytest_vmapguard.dispatch import ops

SOURCE = """\
#include <torch/library.h>
TORCH_LIBRARY(from_cpp, m) {
  m.def("squash(Tensor x) -> Tensor", {at::Tag::pointwise});
  m.def("fill(Tensor(a!) x) -> ()");
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_ops_of_a_shared_library_are_listed(tmp_path, capsys):
    home, library = Path(torch.__file__).parent, tmp_path / "libops.so"
    (tmp_path / "ops.cpp").write_text(SOURCE)
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    build = [
        "g++",
        "-std=c++20",
        "-w",
        "-shared",
        "-fPIC",
        abi,
        f"-I{home}/include",
        "ops.cpp",
        "-o",
        library,
    ]
    subprocess.run([*build, f"-L{home}/lib", "-ltorch_cpu", "-lc10"], cwd=tmp_path, check=True)
    assert main(["audit", "--output-format=json", "--strict", str(library)]) == 1
    assert json.loads(capsys.readouterr().out) == [
        {"op": "from_cpp::fill", "vmap": "raises", "pointwise": False, "mutates": ["x"]},
        {"op": "from_cpp::squash", "vmap": "fallback", "pointwise": True, "mutates": []},
    ]
    with torch.library._scoped_library("from_python", "FRAGMENT") as python:
        python.define("f(Tensor x) -> Tensor")
        assert (ops.is_defined_in_cpp("from_cpp::fill"), ops.is_defined_in_cpp("from_python::f")) == (
            True,
            False,
        )


def test_a_file_that_is_no_library_is_refused_with_the_loaders_reason(tmp_path, capsys):
    (tmp_path / "ops.so").write_text("text")
    assert main(["audit", str(tmp_path / "ops.so")]) == 2
    assert "cannot load" in capsys.readouterr().err
