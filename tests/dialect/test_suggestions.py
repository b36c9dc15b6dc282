"""A name is suggested when it is close, and only then."""

import re

import pytest
from click.testing import CliRunner

from tensmith.cli import main
from tests.dialect.samples import function

ARGUMENTS = "%x: tensor<2xf32>, %scores: tensor<2xf32>, %h1: tensor<2xf32>, %123: tensor<2xf32>"
# What was typed, and after a colon what it was meant to be.
NAMES = {
    "%y = {} %x": "graph.sofmax:graph.softmax graph.layernorm:graph.layer_norm lop.add:loop.add "
    "graph.MatMul:graph.matmul graph.sum:graph.reduce_sum graph.tranpsose:graph.transpose "
    "retrun:return graph.epx:graph.exp graph.dot "
    "graph.frobnicate graph.banana graph.reduce_foo graph.linear graph.attention graph.zz",
    "%y = graph.conv %x, %x {{{} = 1}}": "stride:strides dilation:dilations groups:group "
    "size kernel_type shift",
    "%y = graph.layer_norm %x {{{} = 1}}": "eps:epsilon axes:axis bias alpha",
    '%y = graph.pad %x {{mode = "{}"}}': "reflcet:reflect const:constant mirror zero",
    "%y = graph.neg {}": "%score:%scores %socres:%scores %X:%x %q %h2 %124 %weights %sums",
    "%y = graph.cast %x {{to = {}}}": "fp16:f16 f23:f32 bfloat16:bf16 posit16 int128 e5m28",
}
WORDS = {
    "opt - --passes {}": "fuze:fuse canonicalise:canonicalize tile vectorize inference",
    "opt - {}": "--pases:--passes --traget:--target --pass:--passes --fast --parallel --verbose",
    "{}": "chek:check compile list",
}


def suggestion(arguments, text=""):
    result = CliRunner().invoke(main, arguments.split(), text)
    assert result.exit_code in (1, 2)
    return "".join(re.findall(r"(?i)did you mean[^-'\n]*'?([^'?\n]*)", result.stderr))


def rows(table):
    return [(form, *x.partition(":")[::2]) for form, names in table.items() for x in names.split()]


@pytest.mark.parametrize(("line", "typed", "meant"), rows(NAMES))
def test_names_in_a_text(line, typed, meant):
    assert suggestion("opt -", function(ARGUMENTS, line.format(typed))) == meant


@pytest.mark.parametrize(("command", "typed", "meant"), rows(WORDS))
def test_words_of_a_command(command, typed, meant):
    assert suggestion(command.format(typed), function("")) == meant
