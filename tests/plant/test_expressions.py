import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bumpless.plant.expressions import Expression
from support.plant_fixtures import LAG, create_plant_batch, load_scenario_text

X = 0.7
CASES = {
    "x ^ 2 * 3": 3 * X**2,
    "-x ** 2": -(X**2),
    "2 ** -x": 2**-X,
    "min(x, 1, 0.5) + max(x, 1)": 1.5,
    "clip(x, 0, 0.6)": 0.6,
    "1 if 0 < x < 1 and not x > 2 else 2": 1,
    "where(x > 1 or x == 0, 1, 3) * (x >= 0.5)": 3,
    "atan2(x, -1) + asin(x) + acos(x) + atan(x)": math.atan2(X, -1) + math.pi / 2 + math.atan(X),
    "sqrt(x) * exp(x) / log(x) + log10(x)": math.sqrt(X) * math.exp(X) / math.log(X) + math.log10(X),
    "sin(x) + cos(pi * x) + tan(x)": math.sin(X) + math.cos(math.pi * X) + math.tan(X),
    "sinh(x) - cosh(x) * tanh(x) + abs(-x) * sign(-x)": -X,
    "floor(x) + ceil(x) + (-x) % 0.5": 1.3,
}


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_numpy_and_torch_agree_with_math(text, expected):
    expression = Expression.parse(text)
    assert expression.evaluate({"x": np.array([X])}, np) == pytest.approx(expected)
    assert expression.evaluate({"x": torch.tensor([X])}, torch, torch.float32).item() == pytest.approx(
        expected, 1e-5
    )


def test_the_compiled_kernel_agrees_with_math(tmp_path):
    changes = {"plant.states.x.start": X, "plant.define": {f"d{i}": text for i, text in enumerate(CASES)}}
    changes["sensors"] = {f"s{i}": {"reads": f"d{i}", "range": [-99, 99]} for i in range(len(CASES))}
    assert create_plant_batch(load_scenario_text(tmp_path, LAG, changes)).truth[0, 1:] == pytest.approx(
        list(CASES.values())
    )


def test_python_keywords_and_greek_letters_can_be_names():
    assert Expression.parse("lambda * in.x + \u00b5").names == {"lambda", "in.x", "\u00b5"}


@pytest.mark.parametrize(
    "text",
    [
        "open('f')",
        "x.y()",
        "[1]",
        "'a'",
        "x[0]",
        "(lambda: 1)()",
        "f'{x}'",
        "(x := 1)",
        "1j",
        "sin(1, 2)",
        "1e999",
    ],
)
def test_syntax_outside_the_grammar_is_rejected(text):
    with pytest.raises(ValueError, match=r"not allowed|unknown function|cannot read|takes"):
        Expression.parse(text)


HUGE = {
    "brackets": "(" * 1500 + "1" + ")" * 1500,
    "sum": "1+" * 1900 + "1",
    "signs": "-" * 3900 + "1",
    "number": "1" * 5000,
    "doubling": "(1<" * 60 + "1" + "<1)" * 60,
    "folded": "min(" * 18 + "1" + (",1" * 98 + ")") * 18,
}


@pytest.mark.parametrize("text", HUGE.values(), ids=HUGE)
def test_huge_expressions_are_refused(text):
    with pytest.raises(ValueError, match=r"limit|cannot read"):
        Expression.parse(text)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.sampled_from([*"x19.+-*/^(),<=[ ", "if", "else", "min", "not", "**", "\0", "in"]), max_size=12
    )
)
def test_any_text_is_refused_or_gives_a_number(parts):
    try:
        expression = Expression.parse("".join(parts))
    except ValueError:
        return
    with np.errstate(all="ignore"):
        assert (
            np.asarray(expression.evaluate(dict.fromkeys(expression.names, np.float64(2)), np)).dtype == float
        )
