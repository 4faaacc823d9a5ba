import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.core.figures import figure


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.04, "0.04"),
        (-0.000031234, "-0.00003123"),
        (2.5e-9, "2.5e-09"),
        (-0.0, "0.0"),
        (0.99996, "1.0"),
        (23.456, "23.46"),
        (500, "500.0"),
        (-1234567.89, "-1,234,567.9"),
        (3e30, "3e+30"),
        (float("nan"), "nan"),
    ],
)
def test_a_figure_shows_its_digits(value, text):
    assert figure(value) == text


@given(st.floats(-1e300, 1e300))
def test_a_figure_reads_back_to_four_digits(value):
    text = figure(value, signed=True)
    assert float(text.replace(",", "")) == pytest.approx(value, rel=5.1e-4, abs=0)
    assert text[0] == "+-"[value < 0]
