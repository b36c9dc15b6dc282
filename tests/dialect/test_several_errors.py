"""One run reports each mistake once, in the text's order, and nothing that follows from one."""

import pickle
import re

import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tensmith_dialect.text.printer import print_module
from tests.dialect.samples import WRITTEN, function, sample, text_of

X = "%x: tensor<2x3xf32>"
T = "tensor<2x3xf32>"


def errors_in(text):
    with pytest.raises(tensmith.CompileError) as refusal:
        tensmith.parse(text)
    return [refusal.value, *refusal.value.others]


# A line ends in `// ! words` for each error that it has.
TEXTS = {
    "every kind": f"""
func.func @main({X}) -> {T} {{
  %a = graph.sofmax %x  // ! unknown op
  %b = graph.add %x,, %x  // ! expected a %value
  %c = graph.softmax %x {{axes = 0}}  // ! no attribute 'axes'
  %d = graph.neg %nothing  // ! %nothing is not defined
  %e = graph.matmul %x, %x  // ! inner sizes
  %f = graph.neg %x : tensor<2x3xf16>  // ! is declared
  %g = graph.concat %a, %b, %c, %d, %e, %f {{axis = 0}}
  %h = graph.exp %g
  return %h
}}""",
    "an op that is skipped has errors of its own": f"""
func.func @main({X}) {{
  %a:2 = graph.spilt %x  // ! unknown op
  %b = graph.softmax %a#0 {{axes = 0, axis = 0.5}}  // ! 'axes' ! must be an integer
  %c = graph.add %p, %q : tensor<2xf33>  // ! %p is ! %q is ! unknown type
  %d = graph.ad %a#1, %r  // ! unknown op ! %r is
  %x = graph.iota : tensor<5xi8>  // ! defined twice
  %e = graph.matmul %x, %x
  return
}}""",
    "unfinished lines": f"""
func.func @main({X}) -> {T} {{
  %a = graph.add %x,  // ! expected a %value or a number, but the line ends
  %b = graph.softmax %x {{  // ! expected
  %c = graph.softmax %x {{axis =  // ! expected
  %d =  // ! expected
  %e = graph.gelu %x {{approximate = "ta  // ! not closed
  %f = graph.constant dense<[1,  // ! expected '>'
  %g = graph.neg %x : tensor<3xf32>  // ! is declared
  %h = graph.max %a, %b, %c, %d, %e, %f
  %i = graph.neg %x :  // ! expected
  return %i
}}""",
    "ops of several lines": f"""
func.func @main({X}) {{
  %a = graph.transpose %x {{
    perm = [1,, 0],  // ! expected
    plan.copy = "x"
  }} : tensor<3x2xf32>
  %b = graph.concat %x, %x
      {{axis 0}}  // ! expected
  %c =
    graph.add %x,, %x  // ! expected
  %d = graph.matmul %x, %x  // ! inner sizes
  %e = graph.max %a, %b, %c
  return
}}""",
    "regions": f"""
func.func @main({X}, %n: tensor<i64>, %p: tensor<i1>) {{
  %a = graph.for %i to %n iter_args(%u = %x) {{
    %v = graph.exp %i  // ! it takes floats
    %w = graph.add %u,  // ! expected
    graph.yield %w
  }}
  %b = graph.for %i to %m iter_args(%u = %x) {{  // ! %m is not defined
    %v = graph.matmul %u, %u  // ! inner sizes
    graph.yield %v
  }}
  %c = graph.for %i to %n iter_args(%u = ) {{  // ! expected
    %v = graph.neg %u
    %w = graph.matmul %x, %x  // ! inner sizes
    graph.yield %v
  }}
  %d = graph.if %p {{
    graph.yeild %x  // ! unknown op
  }} els {{  // ! expected 'else'
    %v = graph.matmul %x, %x  // ! inner sizes
    graph.yield %v
  }}
  %e = graph.while iter_args(%u = %a) {{
    graph.condition %q  // ! %q is not defined
  }} do {{
    graph.yield %u
  }}
  %f = graph.max %a, %b, %c, %d, %e
  %g = graph.neg %w2  // ! not defined
  return
}}""",
    "the brace between the halves of a while": f"""
func.func @main({X}, %p: tensor<i1>) {{
  %a = graph.while iter_args(%u = %x) {{
    %q = graph.not %p
    graph.condition %q
  }} od {{  // ! expected
    %v = graph.matmul %u, %u  // ! inner sizes
    graph.yield %v, %q
  }}
  %b = graph.while iter_args(%u = %a) {{
    graph.condition %p
  }} do  // ! expected '{{'
    graph.yield %u
  }}
  %c = graph.neg %u  // ! not defined
  return
}}""",
    "habits from other languages": f"""
module attributes {{tensmith.entyr = "main"}} {{  // ! 'tensmith.entry'
func.func @main({X}) -> {T} {{
  a = graph.neg %x  // ! starts with %
  %b = graph.softmax x {{axis = 0}} : {T}  // ! x is not defined; did you mean '%x'?
  %c = graph.add x, x  // ! starts with %
  %d = graph.add(%x, %x)  // ! without parentheses
  %e = graph.add %x %x : {T}  // ! ',' between operands
  %f = graph.neg %x;  // ! no ';'
  %g = graph.max %a, %b, %c, %d, %e, %f
  return g  // ! did you mean '%g'?
}}
}}""",
    "callees are read first, and reported in their place": f"""
func.func @main({X}) {{
  %a = graph.ngative %x  // ! unknown op
  %b = func.call @body(%x)
  %c = graph.matmul %b, %b  // ! inner sizes
  %d = func.call @header(%x)
  %e = func.call @result(%x)
  %f = graph.matmul %d, %e
  %g = func.call @nowhere(%x)  // ! no function
  return
}}
func.func @body({X}) -> {T} {{
  %y = graph.add %x  // ! got 1 operand
  return %y
}}
func.func @header({X}, %z) -> {T} {{  // ! expected ':'
  %y = graph.matmul %x, %x  // ! inner sizes
  return %z
}}
func.func @result({X}) -> tensor<7xf32> {{  // ! is declared
  return %x
}}""",
    "arguments and aliases": f"""
#a = [1,, 0]  // ! expected
func.func @main(%p: tensor<2xf33>, {X}, %q: tensr<f32>) {{  // ! 'f33' ! 'tensr'
  %y = graph.add %p, %q
  %z = graph.transpose %x {{perm = #a}}
  retrun  // ! unknown op
}}""",
    "braces": f"""
func.func @unclosed({X}) {{
  return  // ! expected '}}'
func.func @unopened({X})  // ! expected
  %y = graph.matmul %x, %x  // ! inner sizes
  return
}}
func.func @main({X}) {{
  %y = graph.softmax %x axis = 0}}  // ! expected
  return
}}""",
    "a region that is not closed": f"""
func.func @f() {{
  graph.nothing  // ! unknown op
  return
}}
func.func @main({X}) -> {T} {{
  %y = graph.for %i to 3 iter_args(%u = %x) {{
    graph.yield %u
  return %y
}}  // ! the file ends""",
    "a brace too many": f"""
module {{
  func.func @main({X}) -> {T} {{
    %y = graph.neg %x }}
    return %y
  }}
}}  // ! found '}}'""",
    "a function after the module": f"""
module {{
  func.func @main({X}) {{
    %y = func.call @late(%x)
    %z = graph.matmul %x, %x  // ! inner sizes
    return
  }}
}}
func.func @late({X}) {{  // ! @late stands outside
  return
}}""",
    "the end of the file": f"""
func.func @main({X}, %p: tensor<i1>) {{
  %y = graph.if %p {{
    %z = graph.neg %q  // ! not defined ! the file ends""",
    "the verifier checks each function that reads well": """
func.func @f() {
  %y = graph.size {of = "M"}  // ! does not follow
  return
}
func.func @g(%x: f32) {  // ! must be tensors
  %y = ""() : () -> ()  // ! unknown op
  return
}""",
}


@pytest.mark.parametrize("marked", TEXTS.values(), ids=TEXTS)
def test_each_mistake_is_reported_once(marked):
    lines = [line.partition("  // ! ") for line in marked.split("\n")]
    wanted = [(n, x) for n, line in enumerate(lines, 1) for x in line[2].split(" ! ") if x]
    found = [(x.location.line, x.message) for x in errors_in("\n".join(x[0] for x in lines))]
    assert [line for line, _ in found] == [line for line, _ in wanted], found
    assert all(words in message for (_, words), (_, message) in zip(wanted, found, strict=True))


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("generic", [False, True])
def test_a_stray_character_on_any_line_is_one_error(name, generic):
    lines = (print_module(sample(name), True) if generic else text_of(name)).split("\n")
    for at, line in enumerate(lines):
        if line and not line.startswith("//"):
            cut = re.match(r"\s*\S+", line).end()
            damaged = [*lines[:at], f"{line[:cut]} ?{line[cut:]}", *lines[at + 1 :]]
            found = [(x.location.line, x.message) for x in errors_in("\n".join(damaged))]
            assert found == [(at + 1, "unexpected '?'")]


def test_the_first_error_is_raised_as_it_would_be_alone():
    first = "%a = graph.matmul %x, %x"
    (alone,) = errors_in(function(X, first))
    error, other = errors_in(function(X, first, "%b = graph.neg %x,"))
    assert type(error) is type(alone) and alone.others == ()
    assert (error.message, error.location, error.notes) == (alone.message, alone.location, ())
    assert str(error) == f"{alone}\n{other}"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_order_is_that_of_the_text_and_not_of_a_loc():
    lines = (f'%y{n} = graph.add %x loc("model.py":{n}:1)' for n in (9, 1))
    assert [str(x.location) for x in errors_in(function(X, *lines))] == [
        "model.py:9:1",
        "model.py:1:1",
    ]


@pytest.mark.parametrize("op", ["graph.nothing %x", "graph.neg %x,,"])
def test_reading_stops_after_twenty(op):
    errors = errors_in(function(X, *(f"%y{n} = {op}" for n in range(500))))
    assert [error.location.line for error in errors] == [*range(2, 22)]
    assert str(errors[0]).endswith("note: reading stopped after 20 errors")


def test_a_command_shows_them_all():
    text = function(X, "%a = graph.sofmax %x", "%b = graph.neg %x,,")
    result = CliRunner().invoke(main, ["opt", "-"], text)
    assert result.exit_code == 1
    assert re.findall(r":(\d+):\d+: error: ", result.stderr) == ["2", "3"]
