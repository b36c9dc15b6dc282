"""A product whose columns count through a batch too."""

import tensmith
from tests.support.graphs import Graph
from tests.support.machine_code import llvm_of
from tests.support.programs import assert_computes, module_of


def test_vectors_across_a_batch_and_its_columns_are_two_masked_accesses():
    body = "%c = graph.matmul %w, %x; return %c"
    for columns, widths in ("[N]", (1, 5, 16, 21, 70)), ("21", (21,)):
        module = module_of(body, f"[M]x9x{columns}xf32", w="9x9xf32", x=f"[M]x9x{columns}xf32")
        program = tensmith.compile(module)
        for at, width in enumerate(widths):
            assert_computes(program, Graph(module, {}, at), {"M": 5, "N": width}, at_end=at % 2)
        assert '"$cut"' in str(tensmith.run_passes(module, "decompose,fuse,lower"))
    assert "masked.gather" not in llvm_of(module)
