"""`oarlock plan`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oarlock._base.checks import describe_error
from oarlock.cli._common import Json, note
from oarlock.cli._flags import Command

if TYPE_CHECKING:
    from oarlock.cost._compare import Comparison
    from oarlock.fitting._planning import Described

app = typer.Typer()

_SWEPT_DEVICES = [2**power for power in range(9)]


@app.command("plan", cls=Command)
def _plan(
    job: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA...|CONFIG|RUN",
            help="Data as for train, a TOML file that lists [[tables]], or a run or its config.",
        ),
    ],
    hardware: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="local, a name such as h100 or tpu-v5e, or a TOML file. Or several: a,b.",
        ),
    ] = None,
    devices: Annotated[
        list[str] | None, typer.Option(metavar="N", help="How many in all. Or several: 8,16.")
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Try all hardware and 1 to 256 devices, unless given.")
    ] = False,
    memory: Annotated[
        float | None, typer.Option(metavar="GB", help="A budget for each device.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="A column to leave out.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="linear, fm, deepfm, dlrm or dcnv2.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Rows per step, on all devices.")] = None,
    config: Annotated[str | None, typer.Option(help="Settings in TOML, as for train.")] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="PATH", help="Compare with this, not a run's own profile.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write plots.")] = None,
    as_json: Json = False,
) -> None:
    """Say whether a job will fit on some hardware, and how fast it will be."""
    from oarlock.cost import devices as _hardware
    from oarlock.embedding.planner import _planning, _sweep
    from oarlock.fitting._planning import describe

    counts = list(map(_count, _listed(devices)))
    if memory is not None:
        _hardware.check_amount("--memory, in GB,", memory, 10**9, 1e-6)
    names = _listed(hardware) or (list(_hardware.CATALOGUE) if sweep else ["local"])
    kinds = list(dict.fromkeys(map(_hardware.resolve, names)))
    flags = {"label": label, "ignore": ignore or None, "model": model, "batch_size": batch_size}
    described = describe(job, config, note, **flags)
    features, traffic, budget = described.features, described.traffic, memory and memory * 1e9
    comparison = _compared(described, profile, kinds[0] if len(names) == 1 and hardware else None)
    if sweep and not counts:
        counts = [n for n in _SWEPT_DEVICES if n <= traffic.batch_size]
    counts = counts or [comparison.devices if comparison else 1]
    plans = [
        plan
        for kind in kinds
        for plan in _planning.plans(features, traffic, True, kind, counts, budget)
    ]
    if html is not None:
        from oarlock._base import remote

        remote.write(html, _sweep.page_of(" ".join(job), plans))
        note(f"Wrote {html}.")
    is_sweep = sweep or len(plans) > 1
    if as_json:
        found = [plan.to_dict() for plan in plans]
        report: dict[str, Any] = {"version": 1, "plans": found} if is_sweep else found[0]
        print(json.dumps(report | {"comparison": comparison and comparison.to_dict()}))
        return
    print(_sweep.text_of(plans) if is_sweep else plans[0])
    if comparison is not None:
        print(f"\n{comparison}")


def _listed(given: list[str] | None) -> list[str]:
    return list(dict.fromkeys(part.strip() for text in given or () for part in text.split(",")))


def _count(text: str) -> int:
    from oarlock.embedding.planner._planner import MOST_DEVICES

    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MOST_DEVICES):
        raise ValueError(f"--devices takes numbers from 1 to {MOST_DEVICES:,}, got {text!r}.")
    return int(text)


def _compared(described: "Described", path: str | None, named: Any) -> "Comparison | None":
    """For the devices that ran the profile. `named` stands for a kind that is not in our list."""
    from oarlock import cost, profiler
    from oarlock._base import remote
    from oarlock.cost.devices import for_device
    from oarlock.embedding import Embedding

    run = described.run
    if path is None and (run is None or "plugins" not in remote.names(run)):
        return None
    try:
        profile = profiler.read(path or run or "")
        name = profile.device_name or "an unnamed device"
        if (hardware := "local" if name == "CPU" else for_device(name) or named) is None:
            raise ValueError(f"{profile.path} is from {name}. Describe it with --hardware.")
        embedding, devices = Embedding(described.features), len(profile.devices)
        plan = embedding.plan(described.traffic, hardware=hardware, devices=devices)
        return cost.compare(plan, profile)
    except (OSError, ValueError) as error:
        if path is not None:
            raise
        note(f"Warning: the run's profile is not compared. {describe_error(error)}")
        return None
