import subprocess

import pytest

import tensmith
from tensmith.backends.cuda import ptxas as finder
from tensmith.backends.cuda.ptxas import assemble, find_ptxas
from tensmith.targets import TARGETS
from tests.runtime.cuda.programs import EMBED, compiled

HEADER = ".version 7.0\n.target sm_80\n.address_size 64\n"


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("sm_")])
def test_every_architecture_assembles_without_spills(ptxas, target):
    if f"'{target}'" not in subprocess.check_output([ptxas, "--help"], text=True):
        pytest.skip(f"this ptxas does not know {target}")
    executable = compiled(EMBED, target)
    assembly = assemble(executable.code.decode(), target)
    assert assembly.cubin.startswith(b"\x7fELF")
    assert any(launch.shared_bytes for launch in executable.launches)
    for launch in executable.launches:
        used = assembly.resources[launch.kernel]
        assert used.registers > 0 and used.spill_store_bytes == 0
        assert used.shared_bytes == launch.shared_bytes


def test_spills_are_reported(ptxas):
    loads = "".join(f"ld.volatile.global.u32 %r{i}, [%p+{4 * i}];\n" for i in range(64))
    stores = "".join(f"st.volatile.global.u32 [%p+{4 * i}], %r{63 - i};\n" for i in range(64))
    body = f".reg .b32 %r<64>;\n.reg .b64 %p;\nld.param.u64 %p, [p];\n{loads}{stores}ret;"
    ptx = HEADER + "".join(
        f".visible .entry {name}(.param .u64 p) .maxnreg {limit}\n{{\n{body}\n}}\n"
        for name, limit in (("tight", 32), ("roomy", 128))
    )
    tight, roomy = map(assemble(ptx, "sm_80").resources.get, ("tight", "roomy"))
    assert tight.registers <= 32 < 64 < roomy.registers
    assert min(tight.spill_store_bytes, tight.spill_load_bytes, tight.stack_bytes) >= 32 * 4
    assert roomy.spill_store_bytes == roomy.spill_load_bytes == roomy.stack_bytes == 0


def test_a_refusal_carries_the_assemblers_words(ptxas):
    with pytest.raises(tensmith.CompileError, match=r"(?s)for sm_80.*frobnicate"):
        assemble(HEADER + ".visible .entry k() { frobnicate; }", "sm_80")


def test_the_path_comes_before_cuda_home(tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "_WHEELS", ())
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    with pytest.raises(tensmith.ResourceError, match="pip install nvidia-cuda-nvcc"):
        assemble(HEADER, "sm_80")
    for folder in ("bin", "path"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ptxas").touch(0o755)
        assert find_ptxas() == tmp_path / folder / "ptxas"
