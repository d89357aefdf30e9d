"""Checkpoints that write only the rows that have changed."""

import os
import shutil

import jax
import numpy as np
import pytest

import oarlock as ol
from oarlock.storage.checkpoints import Checkpoint, Series, _changes, _writer
from tests.embedding.test_keys import keyed
from tests.training.models import SGD, assert_equal, hook, mesh_of, saved
from tests.training.test_checkpoints import cut, flip

ROWS = 40_000
TABLE = ol.Table("t", ROWS, 8, ol.optim.Adagrad(0.1, l2=0.01))


def loss(params, batch, key):
    return jax.numpy.sin(batch["vectors"]["x"] @ params + 1)


def trainer_in(folder, table=TABLE, mesh=None, **options):
    embedding = ol.Embedding({"x": ol.Feature(table)}, mesh)
    options = {"save_every": 1, "steps_per_loop": 1, "keep": 99} | options
    return ol.Trainer(loss, np.ones(8), SGD, embedding=embedding, folder=folder, **options)


#: Each touches about 2% of the rows.
BATCHES = [{"ids": {"x": x}} for x in np.random.default_rng(0).integers(ROWS, size=(30, 800))]


def bits(trainer):
    return jax.tree.map(np.array, jax.tree.leaves((trainer.params, trainer.tables)))


def files(folder, step):
    return sorted((folder / f"checkpoints/{step}").glob("process-*/*"))


def inodes(folder, step):
    return {file.stat().st_ino for file in files(folder, step)}


def written(folder, step):
    """The bytes of a checkpoint that are in no earlier one."""
    earlier = {inode for n in range(step) for inode in inodes(folder, n)}
    return sum(x.st_size for x in map(os.stat, files(folder, step)) if x.st_ino not in earlier)


def read_whole(checkpoint):
    checkpoint.read(checkpoint.arrays)
    return checkpoint.notes["progress"]["step"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run of 12 saves in chains of five, and its state at each."""
    folder, states = tmp_path_factory.mktemp("run"), {}
    trainer = trainer_in(folder)
    note = hook(after_loop=lambda trainer, record: states.update({trainer.step: bits(trainer)}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_changes, "WHOLE_EVERY", 5)
        trainer.train(BATCHES, max_steps=12, hooks=[note])
    return trainer, folder, states


@pytest.fixture
def folder(original, tmp_path):
    """The run up to step 4, as copies that share no file."""
    later = shutil.ignore_patterns(*map(str, range(5, 13)))
    return shutil.copytree(original[1], tmp_path / "run", ignore=later)


def test_saves_write_the_touched_rows_under_l2_and_restore_every_bit(original):
    trainer, folder, states = original
    whole = written(folder, 1)
    assert whole > ROWS * 72
    shares = {step: written(folder, step) / whole for step in states}
    # A patch has the rows of two steps, since it builds on the checkpoint before the last.
    assert [step for step, share in shares.items() if share > 0.05] == [1, 2, 11, 12]
    for step in states:
        trainer.restore(step)
        assert_equal(bits(trainer), states[step])


def test_a_checkpoint_outlives_all_others_and_a_resumed_run_builds_on_it(original, folder):
    for step in (1, 2, 3):
        shutil.rmtree(folder / f"checkpoints/{step}")
    trainer = trainer_in(folder)
    for step in (5, 6, 7):
        trainer.train(BATCHES, max_steps=step)
    assert inodes(folder, 4).isdisjoint(inodes(folder, 5))
    for step in (6, 7):
        assert written(folder, step) < written(folder, 5) / 20
        trainer.restore(step)
        assert_equal(bits(trainer), original[2][step])


@pytest.mark.parametrize("damage", [flip, cut, os.unlink])
def test_a_damaged_patch_is_passed_over(original, folder, damage):
    damage(max((x for x in files(folder, 4) if x.name.endswith("-4")), key=os.path.getsize))
    with pytest.warns(UserWarning, match="4 is damaged.*Using step 3"):
        trainer = trainer_in(folder)
    assert_equal(bits(trainer), original[2][3])


def test_neighbouring_checkpoints_share_no_file(original):
    _, folder, _ = original
    assert inodes(folder, 3) & inodes(folder, 5)
    for step in range(1, 12):
        assert inodes(folder, step).isdisjoint(inodes(folder, step + 1))


@pytest.mark.parametrize(("saves", "options"), [(2, {}), (7, {}), (5, {"keep": 2})])
def test_damage_to_any_one_file_costs_one_checkpoint(original, tmp_path, saves, options):
    embedding = ol.Embedding({"x": ol.Feature(TABLE)})
    options = {"embedding": embedding, "save_every": 1, "steps_per_loop": 1} | options
    trainer = ol.Trainer(loss, np.ones(8), SGD, folder=tmp_path, **options)
    trainer.train(BATCHES, max_steps=saves)
    for file in [*files(tmp_path, saves), tmp_path / f"checkpoints/{saves}/manifest.json"]:
        intact = file.read_bytes()
        # Writing in place reaches every checkpoint that has a link to the file.
        flip(file)
        series = Series(tmp_path)
        assert series.load("latest", read_whole, lambda _: None) == saves - 1
        file.write_bytes(intact)
    flip(max(files(tmp_path, saves), key=os.path.getsize))
    with pytest.warns(UserWarning, match=f"Using step {saves - 1}"):
        trainer.restore()
    trainer.train(BATCHES, max_steps=saves + 2)
    trainer.restore()
    assert_equal(bits(trainer), original[2][saves + 2])


def test_a_run_that_keeps_one_checkpoint_builds_on_that(original, tmp_path):
    trainer = trainer_in(tmp_path, keep=1)
    trainer.train(BATCHES, max_steps=3)
    assert saved(tmp_path) == ["3"]
    assert Checkpoint(tmp_path / "checkpoints/3").depth == 2
    trainer.restore()
    assert_equal(bits(trainer), original[2][3])


def test_what_is_gone_or_cut_off_or_cannot_be_linked_is_written_again(
    original, folder, monkeypatch
):
    def no_links(*_):
        raise PermissionError

    trainer = trainer_in(folder)
    for step, mishap in [
        (5, lambda: None),
        (6, lambda: cut(max(files(folder, 4), key=os.path.getsize))),
        (7, lambda: shutil.rmtree(folder / "checkpoints/5")),
        (8, lambda: shutil.rmtree(folder / "checkpoints/7")),
        (9, lambda: None),
        (10, lambda: monkeypatch.setattr(os, "link", no_links)),
    ]:
        trainer.train(BATCHES, max_steps=step, hooks=[hook(begin=lambda _, act=mishap: act())])
    assert inodes(folder, 6).isdisjoint(inodes(folder, 8))
    for step in (6, 8, 9, 10):
        trainer.restore(step)
        assert_equal(bits(trainer), original[2][step])


def test_what_is_not_copied_is_written_before_the_next_step(original, tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_COPIED_BYTES", 0)
    monkeypatch.setattr(_writer, "_COPIED_SHARE", 0.01)
    trainer = trainer_in(tmp_path)
    trainer.train(BATCHES, max_steps=3)
    for step in (1, 2):
        trainer.restore(step)
        assert_equal(bits(trainer), original[2][step])


def test_a_changed_row_that_is_not_finite_is_named_and_not_saved(tmp_path):
    rate = lambda step: jax.numpy.where(step == 1, np.inf, 0.1)  # noqa: E731
    trainer = trainer_in(tmp_path, ol.Table("t", ROWS, 8, ol.optim.SGD(rate)))
    with pytest.raises(FloatingPointError, match=f"id {BATCHES[1]['ids']['x'].min()} of 'table/t/"):
        trainer.train(BATCHES, max_steps=2)
    assert saved(tmp_path) == ["1"]


@pytest.mark.wide
def test_a_keyed_tables_slot_is_not_taken_for_an_id(tmp_path):
    table = keyed(rows=ROWS, dim=8, optimizer=ol.optim.SGD(lambda step: np.inf))
    with pytest.raises(FloatingPointError, match="because 'table/t/weights' is not finite"):
        trainer_in(tmp_path, table).train(BATCHES, max_steps=1)


@pytest.mark.parametrize(
    "table",
    [
        keyed(rows=ROWS, dim=8, optimizer=ol.optim.RowwiseAdagrad(0.1), initializer=None),
        pytest.param(
            ol.Table("t", ROWS, 8, ol.optim.Adam(0.1), sharding="columns", dtype="bfloat16"),
            marks=pytest.mark.wide,
        ),
    ],
    ids=["keys", "columns"],
)
def test_patches_of_shards_restore_on_one_device(tmp_path, table):
    trainer = trainer_in(tmp_path, table, mesh_of(3))
    trainer.train(BATCHES, max_steps=3)
    assert Checkpoint(tmp_path / "checkpoints/3").depth == 1
    assert written(tmp_path, 3) < written(tmp_path, 1) / 8
    alone = trainer_in(tmp_path, table)
    for read in ol.Embedding.weights, ol.Embedding.slots:
        assert_equal(*(read(x.embedding, x.tables, "t") for x in (alone, trainer)))


@pytest.mark.parametrize(("dtype", "width"), [("u1", 3), ("u2", 5), ("u4", 1), ("u4", 32)])
def test_a_digest_shows_every_flipped_bit_and_a_negated_or_reversed_row(dtype, width):
    row = np.random.default_rng(0).integers(2**31, size=width).astype(dtype)
    flips = np.packbits(np.eye(8 * row.nbytes, dtype=np.uint8), axis=1).view(dtype)
    rows = np.unique([row, row[::-1], row ^ flips.max(), *(row ^ flips)], axis=0)
    assert len(np.unique(_changes._digests_of(rows))) == len(rows)
