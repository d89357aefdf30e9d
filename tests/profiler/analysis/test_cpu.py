"""The analysis of a program that is profiled here, on the CPU."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oarlock as ol
from tests.profiler.traces import assert_nested

ROWS = 10_000


EMBEDDING = ol.Embedding(ol.Feature(ol.Table("item", ROWS, 8, ol.optim.SGD(0.1))))


def loss(weights, vectors):
    with jax.named_scope("mlp"):
        hidden = vectors @ weights  # product
    return (hidden * hidden).mean()


def step(weights, tables, ids, noise, image):
    vectors = EMBEDDING.lookup(tables, ids)  # lookup
    grads = jax.grad(loss, (0, 1))(weights, vectors)
    tables = EMBEDDING.update(tables, ids, grads[1])
    slow = jnp.sort(noise)  # planted
    with jax.named_scope("update_rows"):
        rows = noise.reshape(-1, 8)[jnp.argmax(vectors, 1)]  # gather
    looped = jax.lax.fori_loop(0, 5, lambda _, x: x @ weights[:, :8], vectors)  # loop
    filtered = jax.lax.conv(image, image[:, :, :3, :3], (2, 2), "VALID")  # convolution
    columns = jnp.unstack(noise[:32].reshape(32, 4, -1) * noise[32:].reshape(32, 4, -1), axis=1)
    return weights - grads[0], tables, slow, rows, looped, filtered, columns


def line_of(comment):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{next(i for i, s in enumerate(lines, 1) if s.endswith(f'# {comment}'))}"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)
    noise, image = rng.random((64, 4096), np.float32), np.ones((2, 3, 9, 9), np.float32)
    ids = EMBEDDING.prepare(np.arange(32))
    arguments = np.ones((8, 16), np.float32), EMBEDDING.init(jax.random.key(0)), ids, noise, image
    compiled = jax.jit(step).lower(*jax.block_until_ready(arguments)).compile()
    with ol.profiler.record(tmp_path_factory.mktemp("logs")) as path:
        for _ in range(4):
            jax.block_until_ready(compiled(*arguments))
    return path


@pytest.fixture(scope="module")
def profile(path):
    return ol.profiler.read(path)


def ops_at(profile, comment, category):
    return [op for op in profile.ops if op.source == line_of(comment) and op.category == category]


def test_the_slow_line_comes_first(profile):
    assert (profile.lines[0].name, profile.lines[0].category) == (line_of("planted"), "sort")
    assert sum(op.share for op in profile.ops if op.source) > 0.9
    assert profile.notes == ("No steps are marked, so they are taken from the runs of jit_step.",)
    assert len(profile.steps) == 3


def test_products_have_exact_flops(profile):
    products = ops_at(profile, "product", "matmul")
    # Forward, and for each of the two gradients.
    assert sum(op.flops for op in products) == pytest.approx(4 * 3 * (2 * 32 * 8 * 16), rel=0.1)
    assert all("mlp" in op.scope for op in products)
    assert sum(op.flops for op in ops_at(profile, "loop", "matmul")) == 4 * 5 * (2 * 32 * 8 * 8)
    (convolution,) = (op for op in profile.ops if op.category == "convolution")
    assert convolution.flops == 4 * 2 * (2 * 2 * 4 * 4) * (3 * 3 * 3)


def test_a_gather_is_charged_for_its_rows_only(profile):
    (gather,) = ops_at(profile, "gather", "gather")
    # Rows in, rows out and their indices, in each of four steps.
    assert gather.bytes_accessed == 4 * 4 * (2 * 32 * 8 + 32)


def test_a_fusion_is_charged_for_the_elements_that_its_result_needs(profile):
    # Each column is a fusion of its own, in which the whole product is sliced.
    columns = [op for op in profile.ops if op.shape == "f32[32,1024]"]
    assert {(op.flops, op.bytes_accessed) for op in columns} == {(4 * 2**15, 4 * 3 * 4 * 2**15)}


def test_a_table_kernel_is_charged_for_its_rows_only(profile):
    lookup, update = (
        max((op for op in profile.ops if op.category == f"table {verb}"), key=lambda op: op.flops)
        for verb in ("lookup", "update")
    )
    rows, ids = 32 * 8 * 4, 32 * 4
    assert lookup.flops == update.flops == 4 * 32 * 8
    # A few scalars come on top.
    assert lookup.bytes_accessed / 4 - (ids + 2 * rows) in range(64)
    assert update.bytes_accessed / 4 - (ids + 3 * rows) in range(64)


def test_table_kernels_are_tables_and_a_users_like_scope_is_not(profile):
    assert ops_at(profile, "lookup", "table lookup")
    assert {op.category for op in profile.ops if op.part == "tables"} == {
        "table lookup",
        "table update",
    }
    assert not [op for op in profile.ops if op.part == "tables" and "update_rows" in op.scope]


def test_pairwise_dots_are_products(tmp_path):
    x = np.ones((64, 5, 8), np.float32)
    gradient = jax.jit(jax.grad(lambda x: (ol.pairwise_dots(x) ** 2).sum())).lower(x).compile()
    with ol.profiler.record(tmp_path) as path:
        jax.block_until_ready(gradient(x))
    products = [op for op in ol.profiler.read(path).ops if op.category == "matmul"]
    dots = 64 * 10
    assert sorted((op.flops, op.bytes_accessed) for op in products) == [
        (2 * dots * 8, x.nbytes + 4 * dots),
        (4 * dots * 8, 2 * x.nbytes + 4 * dots),
    ]


def test_xprof_opens_it(path, tmp_path):
    tools = pytest.importorskip("xprof.convert.raw_to_tool_data")
    (file,) = Path(shutil.copytree(path, tmp_path / "copy")).iterdir()
    assert Path(path).parent.parts[-2:] == ("plugins", "profile")
    trace, _ = tools.xspace_to_tool_data([str(file)], "trace_viewer", {})
    assert any(e.get("name", "").startswith("sort") for e in json.loads(trace)["traceEvents"])


def test_the_chrome_trace_nests_and_reads_back(profile, tmp_path):
    profile.write_chrome_trace(tmp_path / "a.json")
    assert_nested(tmp_path / "a.json")
    profile.write_chrome_trace(tmp_path / "a.json.gz")
    again = ol.profiler.read(tmp_path / "a.json.gz")
    assert again.total_self_time_us == pytest.approx(profile.total_self_time_us)
    assert [g.name for g in again.lines] == [g.name for g in profile.lines]
