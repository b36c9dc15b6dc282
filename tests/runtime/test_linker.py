import subprocess
import sys

# As a process looks after XLA or PyTorch has run: free pages that lie gigabytes apart.
SCATTERED = """
import mmap, numpy as np, tensmith, tensmith_runtime
executable = tensmith.compile(tensmith.parse('''
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = graph.exp %x
  return %y
}''')).executable

def reserve(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)

def fill_gaps():
    return [reserve(mmap.PAGESIZE << shift) for shift in range(20, -1, -1) for _ in range(40)]

near, between, far = fill_gaps(), reserve(8 << 30), fill_gaps()
near[-1].close()
assert tensmith_runtime.load(executable)(np.zeros(64, "f")).sum() == 64
"""


def test_code_links_where_free_pages_are_far_apart():
    done = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
