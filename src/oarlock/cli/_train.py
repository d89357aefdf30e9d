"""`oarlock train`: its flags, and what it prints at the end. `fitting.run` does the work."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oarlock._base.checks import check_choice, check_integer, printable
from oarlock.cli import _recommend
from oarlock.cli._common import (
    Coordinator,
    Data,
    Detect,
    Devices,
    Json,
    Processes,
    Rank,
    Restarts,
    StallLimit,
    print_command,
)
from oarlock.cli._figures import summary_lines
from oarlock.cli._flags import Command
from oarlock.models.ranking.families import FAMILIES, list_families

if TYPE_CHECKING:
    from jax.sharding import Mesh

app = typer.Typer()


@app.command("train", cls=Command)
def _train(
    context: typer.Context,
    data: Data,
    out: Annotated[
        str,
        typer.Option(
            metavar="RUN", help="A new folder for the model, or the folder of a run to resume."
        ),
    ],
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL",
            help="The column to predict. Repeat the flag to predict several with one model.",
        ),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option(
            metavar="COL",
            help="To train a recommender, which needs no --label: the column with the user.",
        ),
    ] = None,
    item: Annotated[
        str | None, typer.Option(metavar="COL", help="For a recommender: the column with the item.")
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="COL",
            help="For a recommender: the column with each event's time. Without it, the order "
            "of events is not used.",
        ),
    ] = None,
    join: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="Add the columns of this file, such as a table of users, by joining on the "
            "column that it shares with the data. Can be repeated.",
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="TASK",
            help="binary, multiclass or regression. By default it is inferred from the label.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="MODEL", help=f"{list_families()}. The default is deepfm.")
    ] = None,
    validation: Annotated[
        list[str] | None,
        typer.Option(
            "--eval",
            metavar="FILE",
            help="Validate on this file instead of holding rows out. Can be repeated.",
        ),
    ] = None,
    split_by: Annotated[
        str | None,
        typer.Option(
            metavar="COL",
            help="Hold out rows by this column: the latest rows if it is a time, and otherwise "
            "whole groups, such as users.",
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="Which rows to hold out for validation: latest, groups or random. The default "
            "is latest if the rows have a time, and otherwise random.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="Leave this column out of the model. Can be repeated."),
    ] = None,
    weight: Annotated[
        str | None, typer.Option(metavar="COL", help="The column with each row's weight.")
    ] = None,
    negative_rate: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="If negative rows were downsampled, the share of them that was kept, such as "
            "0.1. Predictions are corrected for it.",
        ),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A TOML file of settings, such as another run's config.toml. Flags override it.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most passes over the data. Training stops sooner if validation no longer "
            "improves.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="The number of rows in each training step.")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The random seed for the split, the initial weights and the shuffling.",
        ),
    ] = None,
    init_from: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            help="Update the model of this earlier run. Give only the rows that it has not seen.",
        ),
    ] = None,
    checkpoint_every: Annotated[
        str,
        typer.Option(
            metavar="PERIOD",
            help="How often to save: a number of steps, or a time such as 30s. The best epoch "
            "is always saved.",
        ),
    ] = "10m",
    profile: Annotated[
        bool,
        typer.Option(
            "--profile",
            help="Record a profile of 20 steps, to read with `oarlock profile report RUN`.",
        ),
    ] = False,
    profile_server: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Listen at this address, so that `oarlock profile capture` can profile the run.",
        ),
    ] = None,
    processes: Processes = None,
    devices: Devices = None,
    coordinator: Coordinator = None,
    rank: Rank = None,
    detect_cluster: Detect = False,
    restarts: Restarts = 3,
    stall_limit: StallLimit = 600,
    as_json: Json = False,
) -> None:
    """Train a model that predicts a column, or a recommender.

    Give --label to predict a column, or --user and --item to recommend items. All other settings
    have defaults that follow from the data. If training is stopped, the same command resumes it.
    """
    from oarlock.runtime.supervisor import Layout, supervise

    layout = Layout(processes, devices, coordinator, rank, detect_cluster, restarts, stall_limit)
    _check_eval_files(context.obj.arguments, data)
    _check_values(model, epochs, batch_size, seed, negative_rate)
    if layout != Layout() and not context.obj.is_worker:
        # Each worker runs this same command, and gets past this point.
        raise typer.Exit(supervise(layout, context.obj.arguments, is_script=False))

    import jax

    from oarlock._base.cache import keep_programs
    from oarlock.cli._progress import TrainingDisplay
    from oarlock.fitting.config import Config
    from oarlock.fitting.recommending import Settings, is_wanted
    from oarlock.fitting.run import train_run
    from oarlock.training import ProfileServer
    from oarlock.training.periods import Period

    Period.parse("--checkpoint-every", checkpoint_every)
    given: dict[str, Any] = {
        "label": label,
        "task": task,
        "model": model,
        "split_by": split_by,
        "split": split,
        "weight": weight,
        "negative_rate": negative_rate,
        "epochs": epochs,
        "batch_size": batch_size,
        "seed": seed,
        "init_from": init_from,
    }
    keep_programs()
    if is_wanted(user, item, time, init_from):
        given |= {"config": config, "ignore": ignore, "eval": validation}
        given |= {"profile": profile or None, "profile_server": profile_server}
        for name, value in given.items():
            if value not in (None, []) and name not in Settings.model_fields:
                raise ValueError(
                    f"A recommender takes no --{name.replace('_', '-')}. Leave it out."
                )
        asked = Settings.of(user=user, item=item, time=time, **given)
        mesh = _make_mesh(devices or 1)
        _recommend.train(data, out, asked, mesh, join or (), checkpoint_every, as_json)
        return
    settings = Config.of(config, ignore, has_validation=bool(validation), **given)
    server = None if profile_server is None else ProfileServer(profile_server)
    mesh = _make_mesh(devices or 1)
    display = TrainingDisplay(as_json, out if profile else None, server)
    with display.showing():
        result = train_run(
            data,
            validation,
            out,
            settings,
            mesh,
            checkpoint_every,
            display,
            with_report=True,
            join=join or (),
        )
    if jax.process_index() > 0:
        return
    if as_json:
        print(json.dumps(result))
    else:
        _print_ending(result, out, example_file=(validation or data)[0], has_profile=profile)


def _make_mesh(devices_per_process: int) -> "Mesh":
    import jax

    # In a job of several processes, the supervisor has given each just its own devices.
    devices = jax.devices() if jax.process_count() > 1 else jax.devices()[:devices_per_process]
    if len(devices) < devices_per_process * jax.process_count():
        raise ValueError(
            f"--devices is {devices_per_process}, but there are {jax.local_device_count()} here."
        )
    return jax.sharding.Mesh(devices, "devices")


def _print_ending(
    result: Mapping[str, object], out: str, example_file: str, has_profile: bool
) -> None:
    """Prints the kept model's figures, and the commands to type next."""
    kept = "the previous model" if result["kept"] == "previous" else f"epoch {result['epoch']}"
    print(
        f"\nKept {kept} in {printable(out)}. On the validation rows:",
        *summary_lines(result),
        sep="\n  ",
    )
    if has_profile:
        print_command("To see where the time went:", "profile", "report", out)
    file = os.path.join(out, "predictions.csv")
    print_command(
        "Next, score this or any other file:", "predict", out, example_file, "--out", file
    )


def _check_values(
    model: str | None,
    epochs: int | None,
    batch_size: int | None,
    seed: int | None,
    negative_rate: float | None,
) -> None:
    """Refuses a bad value by its flag. The settings would name it as Python and TOML spell it."""
    if model is not None:
        check_choice("--model", model, FAMILIES)
    for flag, count in ("--epochs", epochs), ("--batch-size", batch_size):
        if count is not None:
            check_integer(flag, count, 1)
    if seed is not None:
        check_integer("--seed", seed, 0, 2**32 - 1)
    if negative_rate is not None and not 0 < negative_rate <= 1:
        raise ValueError(f"--negative-rate must be above 0 and at most 1, got {negative_rate}.")


def _check_eval_files(arguments: list[str], data: list[str]) -> None:
    """Refuses what the shell makes of `--eval test*.csv`, which would train on all but one file."""
    for flag, _, following in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if flag in ("--eval", "--join") and len(data) > 1 and following in data:
            raise ValueError(
                f"{flag} takes one file, so {following} would be trained on. Put its pattern in "
                f"quotes, or repeat {flag} for each file, with the training files before it."
            )
