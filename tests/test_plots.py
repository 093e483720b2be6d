"""The plots of a report: each value is drawn where its scale says, and names stay text."""

import math
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgectl._internal.bench import plots
from edgectl._internal.bench.measurement import Measurement, as_json


def drawn(*measurements):
    return [ElementTree.fromstring(svg) for _, svg in plots.of(list(map(as_json, measurements)))]


def tick(svg, label, axis):
    """The position of the grid line that this label follows."""
    line = svg[[it.text for it in svg].index(label) - 1]
    return float(line.get(f"{axis}1"))


def points(svg):
    words = svg.find("{*}polyline").get("points").split()
    return [tuple(map(float, it.split(","))) for it in words]


def test_a_distribution_steps_up_at_its_percentile_and_stops_where_requests_were_lost():
    histogram = {10_000: 900, 1_000_000: 90}
    (svg,) = drawn(Measurement("latency", "us", [10], lost=10, histogram=histogram))
    corners = [("0%", "10 µs"), ("90%", "10 µs"), ("90%", "1 ms"), ("99%", "1 ms")]
    assert points(svg) == [(tick(svg, x, "x"), tick(svg, y, "y")) for x, y in corners]


def test_a_curve_goes_through_its_points_in_order():
    values = {300: 20, 100: 60}
    (svg,) = drawn(*(Measurement("a", "%", [it], axis="load", at=at) for at, it in values.items()))
    corners = [("100", "60%"), ("300", "20%")]
    assert points(svg) == [(tick(svg, x, "x"), tick(svg, y, "y")) for x, y in corners]


def test_a_bar_ends_at_its_median_and_names_stay_text():
    name = '</text><script>alert("$1")</script>'
    (svg,) = drawn(Measurement("a", "/s", [10, 40, 50], name), Measurement("a", "/s", [20], "b"))
    bars = svg.findall("{*}rect")[1:]
    ends = [float(it.get("x")) + float(it.get("width")) for it in bars]
    assert ends == pytest.approx([tick(svg, "40/s", "x"), tick(svg, "20/s", "x")], abs=0.2)
    assert float(bars[0].get("y")) < tick(svg, name, "y") < float(bars[1].get("y"))
    assert len(svg.findall("{*}circle")) == 4
    assert svg.find(".//{*}script") is None


NUMBERS = st.sampled_from([0, 1, -3, 1e-6, 0.3, 1000, 1e12, math.inf]) | st.integers(0, 10**7)
MEASUREMENTS = st.builds(
    Measurement,
    name=st.just("a"),
    unit=st.shared(st.sampled_from(["us", "/s", "B"]), key="unit"),
    rounds=st.lists(NUMBERS, min_size=1, max_size=3),
    subject=st.text(max_size=60),
    lost=st.integers(0, 3),
    histogram=st.dictionaries(st.integers(0, 10**10), st.integers(1, 10**6), max_size=4),
    axis=st.shared(st.sampled_from(["", "load"]), key="axis"),
    at=st.integers(0, 10**6),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(MEASUREMENTS, min_size=1, max_size=3))
def test_any_figures_are_drawn_inside_the_frame(measurements):
    for svg in drawn(*measurements):
        frame = svg.find("{*}rect")
        left, top, width, height = (float(frame.get(it)) for it in ("x", "y", "width", "height"))
        places = [(it.get("cx"), it.get("cy")) for it in svg.findall("{*}circle")]
        for line in svg.findall("{*}polyline"):
            places += [it.split(",") for it in line.get("points").split()]
        for x, y in places:
            assert left <= float(x) <= left + width
            assert top <= float(y) <= top + height
