"""What `estimate` takes, and what it returns."""

import inspect
import json
import math

import jax
import jax.numpy as jnp
import pytest

from tests.cost.helpers import estimate, floats


def test_each_operation_has_its_types_and_its_line():
    def layer(x, w):
        with jax.named_scope("dense"):
            y = x @ w
        return (y * 3).astype("bfloat16")

    cost = estimate(layer, floats(2, 3), floats(3, 5))
    product, scaling, cast = cost.ops
    assert list(map(str, product.inputs)) == ["float32[2,3]", "float32[3,5]"]
    assert (product.file, product.scope) == (__file__, "dense")
    assert product.line == inspect.getsourcelines(layer)[1] + 2
    assert (scaling.inputs[1].value, str(cast.outputs[0])) == (3, "bfloat16[2,5]")
    assert json.loads(json.dumps(cost.to_dict(), allow_nan=False))["ops"][0]["flops"] == 60


def test_a_symbolic_batch_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), "float32")

    def doubled(x, w):
        return jnp.concatenate([x, x]) @ w

    unknown = estimate(doubled, x, floats(8, 4))
    assert unknown.ops[-1].outputs[0].shape == ("2*batch", 4)
    assert unknown.unknowns == ("The size 'batch' is counted as 1. Give sizes.",)
    sized = estimate(doubled, x, floats(8, 4), sizes={"batch": 100})
    assert (sized.flops, sized.inaccurate) == (2 * 200 * 8 * 4, False)
    with pytest.raises(ValueError, match=r"No shape has the size 'bach'\. Did you mean 'batch'"):
        estimate(doubled, x, floats(8, 4), sizes={"bach": 100})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "h1000"}, "no hardware named 'h1000'. Use one of tpu-v4, .*h200 or local"),
        ({"donate_argnums": 1}, "donate_argnums must be between 0 and 0"),
        ({"while_trips": -1}, "while_trips must be between"),
        ({"skew": math.nan}, "skew must be between"),
        ({"sizes": {"batch": 0}}, "The size 'batch' must be between 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        estimate(jnp.sin, floats(2), **options)


def test_a_negative_size_is_refused_by_name():
    with pytest.raises(ValueError, match=r"\(-1, 3\) of argument 0/x has a negative size"):
        estimate(lambda batch: batch["x"], {"x": floats(-1, 3)})
