"""Takes a recommender's run from its data to its model, or resumes it.

The first stage holds some events out, and trains until more epochs no longer help on those. The
final stage goes on from its best weights with all events, while the learning rate falls to zero.
A retrain skips the final stage if it keeps the previous model.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.sharding import Mesh

from oarlock._base import notices
from oarlock._base.remote import Location
from oarlock._base.types import JsonObject
from oarlock.data.sources import Data, ReadHints, Source, open_sources
from oarlock.data.spelling import folded_name
from oarlock.fitting.ingest import read_side_tables, update_side_tables
from oarlock.fitting.recommending._folder import Inheritance, Parent, RecommenderFolder
from oarlock.fitting.recommending._log import Log
from oarlock.fitting.recommending._recipe import Recipe, Side
from oarlock.fitting.recommending._retraining import (
    Usual,
    Verdict,
    affinity,
    check_new_ids,
    compare,
    with_events,
)
from oarlock.fitting.recommending._settings import Settings
from oarlock.fitting.recommending._side_columns import SideColumns
from oarlock.fitting.recommending._validation import VALIDATION_K, Validation
from oarlock.fitting.run import check_alike
from oarlock.fitting.run_folder import FINAL, describe_files
from oarlock.models.retrieval.events import Columns
from oarlock.models.retrieval.metrics import NAMES
from oarlock.models.retrieval.model import POPULAR, Recommender
from oarlock.runtime.messages import first_of
from oarlock.training import EarlyStopping, WarmStart

#: The final stage has half the epochs of the first one's best, and at least this many.
_FEWEST_FINAL_EPOCHS = 2
#: The epochs of a log that has nothing to hold out.
_EPOCHS_WITHOUT_VALIDATION = 8
_TITLES = {"sequence": "a sequence model", "towers": "two towers"}


def is_wanted(user: str | None, item: str | None, time: str | None, init_from: object) -> bool:
    """Returns whether these settings ask for a recommender, and not for a model of a label."""
    if (user, item, time) != (None, None, None):
        return True
    return isinstance(init_from, str | os.PathLike) and RecommenderFolder(init_from).has_run()


def train_recommender(
    data: Data,
    out: Location,
    asked: Settings,
    mesh: Mesh,
    join: Sequence[Data] = (),
    checkpoint_every: str = "10m",
    show: Callable[[str], None] = lambda line: None,
) -> Recommender:
    """Trains, or resumes, to the end. All processes call this together.

    Args:
        data: The events.
        out: The run's folder.
        asked: The settings as the user has given them.
        mesh: The devices to train on.
        join: Side tables of users and of items.
        checkpoint_every: A number of steps, or a time such as "30s".
        show: Gets a line about each stage and each validation.
    """
    folder = RecommenderFolder(out)
    parent_run = None if asked.init_from is None else RecommenderFolder(asked.init_from)
    parent = None if parent_run is None else parent_run.as_parent()
    settings = asked if parent is None else asked.inheriting(parent.settings)
    columns = settings.columns()
    if not first_of(folder.has_run):
        first_of(folder.check_unused)
    with notices.collecting_warnings() as warnings, contextlib.ExitStack() as stack:
        sources = stack.enter_context(open_sources(data, ReadHints(columns.names)))
        side_files = [stack.enter_context(open_sources(table, ReadHints())) for table in join]
        if not (sources and all(side_files)):
            raise ValueError("Name one or more files to train on, and for each table to join.")
        check_alike([source.size for source in itertools.chain(sources, *side_files)])
        inputs = {
            "asked": settings.model_dump(),
            "training": describe_files(sources, earlier=()),
            "side": describe_files(list(itertools.chain(*side_files)), earlier=()),
            "parent": None if parent_run is None else parent_run.model_digest(),
        }
        check_alike(inputs)
        # A mistake in the data must leave no folder, which would refuse the mended data.
        run = _Run(folder, settings, parent, sources, side_files, mesh, checkpoint_every, show)
        stack.enter_context(folder.locked())
        first_of(lambda: folder.begin(inputs))
        if not first_of(folder.is_finished):
            run.train(warnings)
    return folder.recommender()


class _Run:
    """The state of one call of `train_recommender`."""

    def __init__(
        self,
        folder: RecommenderFolder,
        settings: Settings,
        parent: Parent | None,
        sources: Sequence[Source],
        side_files: Sequence[Sequence[Source]],
        mesh: Mesh,
        save_every: str,
        show: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._mesh = mesh
        self._save_every = save_every
        self._show = show
        self._parent = parent
        self._start = None if parent is None else WarmStart(parent.weights.location)
        self._usual = Usual() if parent is None else parent.inheritance.usual
        log = Log.read(sources, settings.columns(), None if parent is None else parent.log)
        if not log.is_new.any():
            raise ValueError(
                f"{settings.init_from} has all of these events already. Give newer ones."
            )
        self._side = _read_side(side_files, sources, log.columns, parent)
        if "item" in self._side:
            log = dataclasses.replace(log, items=log.items.extended(self._side["item"].keys))
        self._log = log

        network = settings.network("sequence" if log.has_order else "towers")
        if parent is not None:
            network = parent.model.network
        elif settings.time is not None and network.family == "towers":
            notices.inform(
                f"No user has events at two values of {settings.time!r}, so they have no order."
            )
        self._split = log.split(network.family == "sequence", settings.seed)
        keys = {"user": log.users, "item": log.items}
        side = {role: Side(x.bags(keys[role]), len(x.values)) for role, x in self._side.items()}
        users = log.users_to_train(settings.seed)
        self._final = Recipe(network, log, log.histories, users, side, settings.seed)
        self._first = None
        if len(self._split.users):
            self._first = Recipe(network, log, self._split.training, users, side, settings.seed)

    def train(self, warnings: list[str]) -> None:
        """Trains what is left, and writes the model."""
        log, parent, split = self._log, self._parent, self._split
        family = self._final.network.family
        self._show(
            f"Training {_TITLES[family]} on {len(log.times):,} events of {len(log.users):,} users "
            f"and {len(log.items):,} items, and validating on {len(split.users):,} users."
        )
        if parent is not None:
            self._usual = dataclasses.replace(self._usual, new_ids=check_new_ids(log, self._usual))
        result: JsonObject = {"model": family, "k": VALIDATION_K, "users": len(split.users)}
        result |= {"kept": "new", "data": log.counts()}
        if self._first is None:
            notices.warn(
                "The model is not validated, because too few users have both a history and a "
                "further item that could be held out."
            )
            epochs = min(self._settings.epochs, _EPOCHS_WITHOUT_VALIDATION)
            model = self._train_final(epochs, self._start, first_step=0)
        else:
            model, figures = self._train_and_validate(self._first)
            result |= figures
        model = dataclasses.replace(model, validation=result | {"warnings": warnings})
        weights = parent.weights if parent and result["kept"] == "previous" else None
        inheritance = Inheritance(self._side, self._usual)
        first_of(lambda: self._folder.keep(model, log, inheritance, weights))

    def _train_and_validate(self, recipe: Recipe) -> tuple[Recommender, JsonObject]:
        """Returns the model to keep, and the figures of the run's result."""
        log, parent, split = self._log, self._parent, self._split
        trained, best = self._train_first(recipe)
        figures = {name: best[name] for name in (*NAMES, "epoch")}
        figures[POPULAR] = {name: best[f"{POPULAR}_{name}"] for name in NAMES}
        if parent is not None:
            # One process decides, so that all take the same turn on any mix of hardware.
            decide = functools.partial(compare, parent.model, trained, log, split, self._usual)
            verdict = Verdict(*first_of(decide))
            figures["previous"] = verdict.figures
            if verdict.keeps_previous:
                model = with_events(parent.model, log, log.histories)
                model = dataclasses.replace(model, is_set_aside=log.is_new & verdict.looks_shuffled)
                retrained = {name: best[name] for name in NAMES}
                return model, figures | verdict.figures | {
                    "kept": "previous",
                    "retrained": retrained,
                }
        if best["ndcg"] < figures[POPULAR]["ndcg"]:
            notices.warn("On the held-out events, the model is worse than the popular items.")
        usual_affinity = affinity(trained, split) or self._usual.affinity
        self._usual = dataclasses.replace(self._usual, affinity=usual_affinity)
        epochs = min(self._settings.epochs, max(_FEWEST_FINAL_EPOCHS, math.ceil(best["epoch"] / 2)))
        start = WarmStart(self._folder.location, with_optimizer_state=True)
        return self._train_final(epochs, start, best["step"]), figures

    def _train_first(self, recipe: Recipe) -> tuple[Recommender, JsonObject]:
        """Returns the model of the best validation, and that validation's record."""
        validation = Validation(recipe, self._split, self._show)
        trainer = recipe.trainer(
            self._mesh,
            lambda step: jnp.float32(1),
            folder=self._folder,
            warm_start=self._start,
            metrics=validation.metrics,
            save_every=self._save_every,
            keep=2,
        )
        if trainer.step:
            self._show(f"Resuming from step {trainer.step:,}.")
        trainer.train(
            recipe.epoch,
            name="events",
            epochs=self._settings.epochs,
            validation=validation.batches,
            early_stopping=EarlyStopping("ndcg", patience=self._settings.patience),
            hooks=[validation],
        )
        assert trainer.best is not None
        with trainer.best_weights():
            return recipe.model(trainer), trainer.best

    def _train_final(self, epochs: int, start: WarmStart | None, first_step: int) -> Recommender:
        """Trains on all events. `first_step` is where the optimizers' count of steps starts."""
        self._show(f"Learning from all events for {epochs} epochs.")
        steps = epochs * self._final.steps_per_epoch
        trainer = self._final.trainer(
            self._mesh,
            lambda step: jnp.clip((first_step + steps - step) / steps, 0, 1),
            folder=self._folder.subfolder(FINAL),
            warm_start=start,
            save_every=self._save_every,
            keep=2,
        )
        trainer.train(self._final.epoch, name="events", epochs=epochs)
        return self._final.model(trainer)


def _read_side(
    side_files: Sequence[Sequence[Source]],
    sources: Sequence[Source],
    columns: Columns,
    parent: Parent | None,
) -> dict[str, SideColumns]:
    """Returns the joined columns, by "user" or "item"."""
    earlier = {} if parent is None else parent.inheritance.side
    if parent is None:
        tables = read_side_tables(side_files, sources, labels=())
    else:
        tables = update_side_tables([x.table for x in earlier.values()], side_files)
    roles = {folded_name(columns.user): "user", folded_name(columns.item): "item"}
    side = {}
    for table in tables:
        role = roles.get(folded_name(table.key))
        if role is None:
            raise ValueError(
                f"{table.name} would be joined on {table.key!r}, but a recommender joins only on "
                f"{columns.user!r} or {columns.item!r}."
            )
        side[role] = SideColumns.fit(table, earlier.get(role))
    return side
