"""Copies count as copies, and one that a donation would avoid is named with that cure."""

import json

import jax
import numpy as np
import pytest

import oarlock as ol
from tests.profiler.traces import command, event, on_tpu, op, write

ROWS = 100_000
TABLE = f"f32[{ROWS},16]"
CURE = "copies its argument `tables` in every call. To update it in place, donate it with `donate_"


def record(folder, function, *arguments, **jit_options):
    compiled = jax.jit(function, **jit_options).lower(*arguments).compile()
    # Otherwise the end of the tables' initialisation may be in the profile.
    jax.block_until_ready(arguments)
    with ol.profiler.record(folder) as path:
        jax.block_until_ready(compiled(*arguments))
    return path


def table_step(mesh=None, repeats=1):
    """A step that looks a table up and updates it, and the step's arguments."""
    sharding = {} if mesh is None else {"sharding": "rows"}
    table = ol.Table("item", ROWS, 16, ol.optim.Adagrad(0.1), **sharding)
    embedding = ol.Embedding(ol.Feature(table), mesh=mesh)

    def step(tables, ids):
        def once(_, tables):
            return embedding.update(tables, ids, embedding.lookup(tables, ids))

        return once(0, tables) if repeats == 1 else jax.lax.fori_loop(0, repeats, once, tables)

    return step, embedding.init(jax.random.key(0)), embedding.prepare(np.arange(32))


@pytest.fixture(scope="module")
def forgotten(tmp_path_factory):
    return record(tmp_path_factory.mktemp("logs"), *table_step())


def test_the_copy_of_a_table_is_no_lookup(forgotten):
    profile = ol.profiler.read(forgotten)
    copies = [op for op in profile.ops if op.shape == TABLE]
    # The weights and the accumulators.
    assert [(op.category, op.part, op.undonated_argument) for op in copies] == 2 * [
        ("copy", "copies", "tables")
    ]
    assert profile.by_category.children[0].name == "copy"
    assert profile.breakdown.copies_us > profile.breakdown.tables_us


def test_every_report_names_the_copy_and_its_cure(forgotten, tmp_path, capsys):
    page, trace = tmp_path / "a.html", tmp_path / "a.json"
    text = command(capsys, "report", forgotten, "--html", page, "--chrome-trace", trace)[1]
    findings = json.loads(command(capsys, "report", forgotten, "--json")[1])["findings"]
    for report in text, findings[0], page.read_text(), ol.profiler.read(trace).findings[0]:
        assert f"jit_step {CURE}" in report


@pytest.mark.parametrize("case", ["in a loop", pytest.param("sharded", marks=pytest.mark.wide)])
def test_other_steps_that_forget_to_donate(tmp_path, case):
    if case == "sharded":
        step_and_arguments = table_step(mesh=jax.sharding.Mesh(jax.devices()[:2], "devices"))
    else:
        step_and_arguments = table_step(repeats=3)
    findings = ol.profiler.read(record(tmp_path, *step_and_arguments)).findings
    assert any(CURE in finding for finding in findings)


def test_a_step_that_donates_gets_no_such_advice(tmp_path):
    profile = ol.profiler.read(record(tmp_path, *table_step(), donate_argnums=0))
    assert {op.undonated_argument for op in profile.ops} == {None}
    assert not [op for op in profile.ops if op.shape == TABLE]
    assert "donate" not in " ".join(profile.findings)


def test_only_an_argument_that_a_result_could_replace_is_named(tmp_path):
    def step(donated, forgotten, consumed, rows):
        updated = [array.at[rows].add(1) for array in (donated, forgotten, consumed)]
        return *updated[:2], updated[2].sum()

    arrays = [jax.numpy.ones((rows, 8)) for rows in (1000, 2000, 1000)]
    profile = ol.profiler.read(record(tmp_path, step, *arrays, np.arange(4), donate_argnums=0))
    copies = {op.shape: op.undonated_argument for op in profile.ops if op.category == "copy"}
    assert copies == {"f32[2000,8]": "forgotten", "f32[1000,8]": None}


def test_without_programs_a_copy_is_known_by_its_name(tmp_path):
    in_lookup = {"tf_op": "jit(f)/lookup_item/jit(lookup)/gather:"}
    ops = on_tpu(
        op("copy.1", 0, 10, hlo_category="data formatting", **in_lookup),
        op("copy-done.2", 10, 20, **in_lookup),
        op("wrapped_copy", 30, 5, **in_lookup),
        op("copy_gather_fusion", 35, 1, **in_lookup),
    )
    breakdown = ol.profiler.read(write(tmp_path / "a.xplane.pb", ops)).breakdown
    assert (breakdown.copies_us, breakdown.tables_us) == (35, 1)


@pytest.mark.parametrize(("copy_us", "is_named"), [(20, True), (2, False)])
def test_a_missing_donation_is_named_below_the_three_largest_costs(tmp_path, copy_us, is_named):
    ops = [op(f"dot.{i}", 100 * i, 100) for i in range(3)]
    ops += [
        op(f"copy.{name}", 300 + i * copy_us // 2, copy_us // 2, undonated_argument=name)
        for i, name in enumerate("ab")
    ]
    extra = ol.profiler.read(write(tmp_path / "a.xplane.pb", on_tpu(*ops))).findings[3:]
    expected = ["6.2% of the time (20.0 µs): jit_f copies its arguments `a`, `b`"]
    assert [text.partition(" in every call")[0] for text in extra] == (expected if is_named else [])


def test_a_gpu_is_not_idle_while_it_copies(tmp_path):
    copying = [
        event("MemcpyH2D", 0, 40, memcpy_details="size:4"),
        # Half of this is hidden behind the product.
        event("MemcpyD2H", 60, 20, memcpy_details="size:4"),
        event("Memset", 85, 3, memset_details="size:4"),
        event("__amd_rocclr_copyBuffer.kd", 88, 2),
    ]
    computing = [op("dot.1", 50, 20), event("another_librarys_kernel", 95, 5)]
    planes = {
        "/device:GPU:0": {"Stream #1(Compute)": computing, "Stream #2(Memcpy)": copying},
        "/device:GPU:1": {"Stream #3(Memcpy)": copying[:1]},
        "/host:CPU": {"python": [event("train", 0, 100, step_num=1)]},
    }
    profile = ol.profiler.read(write(tmp_path / "a.xplane.pb", planes))
    profile.write_chrome_trace(tmp_path / "a.json")
    for times in (
        profile.breakdown,
        profile.mean_step,
        ol.profiler.read(tmp_path / "a.json").breakdown,
    ):
        assert (times.copies_us, times.compute_us, times.idle_us) == (40 + 10 + 3 + 2, 25, 20)
    assert [op.name for op in profile.ops] == ["dot.1"]
    assert profile.findings[0].startswith("55.0% of the time (55.0 µs): The devices copy memory")
    assert "20.0% of the time (20.0 µs): dot.1" in "".join(profile.findings)
    assert profile.notes == (
        "65.0 µs of memory copies count as copies, but not as operations.",
        "5.00 µs of kernels outside any program count as compute, but not as operations.",
        "40.0 µs on GPUs that ran no operation are left out.",
    )
