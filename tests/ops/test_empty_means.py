"""The mean of nothing is NaN, also where the compiler can see that there is nothing."""

import numpy as np
import pytest

import tensmith
from tests.support.programs import module_of


@pytest.mark.parametrize("element", ["f32", "f64", "f16"])
@pytest.mark.parametrize("use", ["relu %m", "max %m, 1.0", "min 1.0, %m"])
def test_it_stays_nan(use, element):
    body = f"""%e = graph.slice %x {{starts = [1], ends = [1], axes = [1]}};
        %m = graph.reduce_mean %e {{axes = [1]}}; %y = graph.{use}; return %y"""
    module = module_of(body, f"40x1x{element}", x=f"40x2x{element}")
    assert np.isnan(tensmith.compile(module)(np.ones((40, 2), f"float{element[1:]}"))).all()
