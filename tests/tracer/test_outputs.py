"""A trace as JSON, as text, as TensorBoard's summaries and as a heat map."""

import functools
import json
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import oarlock as ol
from oarlock.tracer import point, trace
from tests.tracer.programs import X

NAME = "<script>&\x1b[2J"


@functools.cache
def traces():
    traced = trace(lambda x: jnp.sqrt(point({"a": x * 1}, NAME)["a"]), "norm", include="sqrt")
    return [traced(np.float32([x]))[1] for x in (4, 9, -1)]


def test_json_is_strict_and_text_cannot_drive_a_terminal():
    found = json.loads(traces()[2].to_json(), parse_constant=pytest.fail)
    assert found["stats"] == {f"{NAME}/a": {"norm": 1}, "sqrt.3": {"norm": "nan"}}
    assert (found["format_version"], found["step"], found["first_bad"]["primitive"]) == (
        1,
        2,
        "sqrt",
    )
    assert found["first_bad"]["operands"][0]["min"] == -1
    assert "\x1b" not in traces()[2].table() + traces()[2].report()


def test_tensorboard_reads_the_summaries(tmp_path):
    ol.tracer.write_tensorboard([*traces(), trace(lambda x: x, "full-tensor")(X)[1]], tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    scalars = [(event.step, event.value) for event in events.Scalars("norm/sqrt.3")]
    np.testing.assert_equal(scalars, [(0, 2), (1, 3), (2, np.nan)])
    np.testing.assert_array_equal(make_ndarray(events.Tensors("tensor/x")[0].tensor_proto), X)
    assert events.Histograms("histogram/x")[0].histogram_value.num == 4


@pytest.mark.parametrize(("healthy", "columns"), [(1, 2), (1000, 126)])
def test_the_heat_map_escapes_names_and_never_hides_a_bad_step(tmp_path, healthy, columns):
    image = ol.tracer.heat_map(traces()[:1] * healthy + traces()[2:], tmp_path / "map.svg")
    assert (tmp_path / "map.svg").read_text() == image
    marked, root = ElementTree.fromstring(image).findall("{*}g")
    assert marked.find("{*}title").text == "<script>&\\x1b[2J/a"
    before, last = root.findall("{*}rect")
    assert last.get("fill") == "#e4341f" != before.get("fill")
    assert float(last.get("width")) == pytest.approx(640 / columns, abs=0.1)
    with pytest.raises(ValueError, match="one of 'norm'"):
        ol.tracer.heat_map(traces(), statistic="mean")
