"""The layout that is spelled and the recipe that runs are those that were chosen."""

import re

import pytest

import tensmith
from tensmith.analysis.fingerprints import fingerprint
from tensmith.analysis.kernel import Kernel
from tensmith.graph.convolution import choose
from tensmith.targets import target_named
from tests.support.programs import module_of

TO_KERNELS = "expand-layers,channels-last,decompose,fuse"


def convolution(x, w, attributes=""):
    body = f"%y = graph.conv %x, %w {{{attributes}}}; return %y"
    return module_of(body, "?x?x?x?xf32", x=f"{x}xf32", w=f"{w}xf32")


def summing_kernel(module):
    kernels = (Kernel.of(op) for op in module.entry.ops if op.name == "kernel.compute")
    (kernel,) = (kernel for kernel in kernels if kernel.sums)
    return kernel


# For AVX-512, NEON and a GPU: Contraction or Direct, in capitals if the channels stay first.
@pytest.mark.parametrize(
    ("x", "w", "attributes", "expected"),
    [
        ("1x32x14x14", "32x32x3x3", "pads = [1, 1, 1, 1]", "ccc"),
        ("1x3x30x30", "8x3x7x7", "pads = [3, 3, 3, 3], strides = [2, 2]", "ccc"),
        ("1x16x32x32", "8x16x1x1", "", "CCC"),
        ("1x16x32x32", "1x16x1x1", "", "DDD"),
        ("1x16x7x7", "1x16x1x1", "", "ccc"),
        ("1x8x5x5", "128x1x5x5", "group = 8", "ddd"),  # one pixel
        ("1x16x7x7", "8x16x1x1", "", "ccc"),
        ("[N]x[C]x[H]x[W]", "8x[C]x3x3", "", "ccc"),
        ("1x8x14x14", "8x1x3x3", "group = 8", "ddd"),
        ("1x8x40x40", "8x1x3x3", "group = 8", "DdD"),
        ("1x8x[H]x[W]", "8x1x3x3", "group = 8", "DDD"),
        ("1x8x90x90", "8x1x3x3", "group = 8, strides = [3, 3]", "ddd"),
        ("1x8x20x20", "8x1x17x17", "group = 8", "ddd"),  # longer than a chain
        ("1x8x14x14", "16x1x3x3", "group = 8", "ddd"),
        ("1x32x14x14", "32x4x3x3", "group = 8", "ddc"),
        ("1x32x14x14", "32x16x3x3", "group = 2", "ccc"),
        ("1x1x99x99", "1x1x3x3", "", "DDD"),
        ("1x2x14x14", "1x2x3x3", "", "ddd"),
        ("1x8x14x14", "1x8x3x3", "", "ccc"),
    ],
)
def test_the_layout_and_the_recipe_follow_the_choice(x, w, attributes, expected):
    module = convolution(x, w, attributes)
    for name, letter in zip(("x86-64-v4", "neoverse-n1", "sm_80"), expected, strict=True):
        choice = choose(module.entry.results[0].op, target_named(name))
        algorithm = choice.channels_first or choice.algorithm
        assert (algorithm[0].upper() if choice.channels_first else algorithm[0]) == letter
        laid_out = tensmith.run_passes(module, "channels-last", target=name)
        assert ("graph.materialize" not in str(laid_out)) == letter.isupper()
        fused = tensmith.run_passes(module, TO_KERNELS, target=name)
        kernel = summing_kernel(fused)
        assert kernel.family == kernel.sums[0]["plan.algorithm"] == algorithm
        if "pads" in attributes:
            assert (not kernel.conditions(kernel.ops)) == choice.stores_padding
        # Text that states nothing comes to the same recipe, and to the same tuning record.
        bare = summing_kernel(tensmith.parse(re.sub(r', plan.algorithm = "\w+"', "", str(fused))))
        assert "plan.algorithm" not in bare.sums[0].attributes and bare.family == kernel.family
        assert len({fingerprint(each.op, target_named(name)) for each in (kernel, bare)}) == 1


def test_kernels_that_differ_only_in_the_stated_algorithm_get_their_own_recipes():
    body = """%y = graph.conv %x, %w {group = 8}
        %z = graph.conv %u, %w {group = 8, plan.algorithm = "contraction"}; return %y, %z"""
    image = "1x8x14x14xf32"
    module = module_of(body, "?x?x?x?xf32, ?x?x?x?xf32", x=image, u=image, w="8x1x3x3xf32")
    lowered = tensmith.run_passes(module, f"{TO_KERNELS},schedule,lower")
    assert {name.rstrip("0123456789") for name in lowered.functions} >= {"direct", "contraction"}
