"""`oarlock plan`: the flags, and the choice of what to plan for and what to print.

`oarlock.fitting` describes the job, and `oarlock.embedding.planner` plans it. They are imported
only when the command runs, so that `oarlock --help` does not load JAX.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from oarlock._base.checks import describe_error
from oarlock.cli._common import Json, note
from oarlock.cli._flags import Command
from oarlock.models.ranking.families import list_families

if TYPE_CHECKING:
    from oarlock.cost import Hardware, Plan
    from oarlock.cost.comparison import Comparison
    from oarlock.fitting.planning import Described

app = typer.Typer()

#: The numbers of devices that --sweep tries: 1, 2, 4 and so on up to 256.
_SWEPT_DEVICES = [2**power for power in range(9)]
_SWEEP_JSON_VERSION = 1


@app.command("plan", cls=Command)
def _plan(
    job: Annotated[
        list[str],
        typer.Argument(
            metavar="JOB",
            help="The job to plan: data files as for `oarlock train`, a TOML file that lists "
            "[[tables]], or a run's folder or config.toml.",
        ),
    ],
    hardware: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The hardware: local (the default), a name such as h100 or tpu-v5e, or a TOML "
            "file. Separate several with commas.",
        ),
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N",
            help="The total number of devices. Separate several with commas, as in 8,16.",
        ),
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="Compare all known hardware and 1 to 256 devices. --hardware and --devices "
            "narrow the comparison.",
        ),
    ] = False,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="The most memory that the job may use on each device."),
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="COL", help="The column to predict.")] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="Leave this column out of the model. Can be repeated."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="MODEL", help=f"{list_families()}. The default is deepfm.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The number of rows in each step, on all devices together."),
    ] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A TOML file of settings, as for `oarlock train`."),
    ] = None,
    profile: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Compare the plan with this profile. By default a run is compared with its own.",
        ),
    ] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write an HTML page with plots.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate the memory and the speed of a job on some hardware."""
    from oarlock._base import remote
    from oarlock.cost.devices import CATALOGUE, resolve
    from oarlock.embedding import planner
    from oarlock.fitting.planning import describe

    device_counts = list(map(_parse_device_count, _split_commas(devices)))
    budget_bytes = _budget_bytes(memory)
    given_names = _split_commas(hardware)
    default_names = list(CATALOGUE) if sweep else ["local"]
    # Two names may mean the same hardware.
    kinds = list(dict.fromkeys(map(resolve, given_names or default_names)))

    described = describe(
        job, config, label=label, ignore=ignore or None, model=model, batch_size=batch_size
    )
    comparison = _compare_with_profile(
        described, profile, kinds[0] if len(given_names) == 1 else None
    )
    if not device_counts:
        device_counts = _default_device_counts(sweep, described.traffic.batch_size, comparison)
    # The job is planned as it would run where Oarlock's C++ kernels are installed.
    native = True
    plans = []
    for kind in kinds:
        plans += planner.plans(
            described.features, described.traffic, native, kind, device_counts, budget_bytes
        )

    if html is not None:
        remote.write(html, planner.page_of(" ".join(job), plans))
        note(f"Wrote {html}.")
    is_sweep = sweep or len(plans) > 1
    if as_json:
        print(_json_of(plans, is_sweep, comparison))
        return
    print(planner.text_of(plans) if is_sweep else plans[0])
    if comparison is not None:
        print(f"\n{comparison}")


def _split_commas(values: list[str] | None) -> list[str]:
    """The distinct items of a flag that may be repeated, each time with a list such as "8,16"."""
    items = [item.strip() for value in values or () for item in value.split(",")]
    return list(dict.fromkeys(items))


def _parse_device_count(text: str) -> int:
    from oarlock.embedding.planner import MOST_DEVICES

    # The length is checked since `int` refuses thousands of digits with an error of its own.
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MOST_DEVICES):
        raise ValueError(f"--devices takes numbers from 1 to {MOST_DEVICES:,}, got {text!r}.")
    return int(text)


def _budget_bytes(gigabytes: float | None) -> float | None:
    from oarlock.cost.devices import check_amount

    if gigabytes is None:
        return None
    check_amount("--memory, in GB,", gigabytes, most=10**9, least=1e-6)
    return gigabytes * 1e9


def _default_device_counts(
    sweep: bool, batch_size: int, comparison: "Comparison | None"
) -> list[int]:
    """Those of a sweep, or else as many devices as the profile has, or else one."""
    if sweep:
        # Each device needs at least one example.
        return [count for count in _SWEPT_DEVICES if count <= batch_size]
    return [1 if comparison is None else comparison.devices]


def _compare_with_profile(
    described: "Described", path: str | None, named_hardware: "Hardware | None"
) -> "Comparison | None":
    """Compares with the profile at `path`, or else with the run's own if it has one.

    A fault in the run's own profile is only a warning, since the user did not ask for it.
    """
    from oarlock._base import remote

    if path is not None:
        return _compare(described, path, named_hardware)
    # JAX's profiler writes into a folder of this name.
    if described.run is None or "plugins" not in remote.names(described.run):
        return None
    try:
        return _compare(described, described.run, named_hardware)
    except (OSError, ValueError) as error:
        note(f"Warning: the run's profile is not compared. {describe_error(error)}")
        return None


def _compare(described: "Described", path: str, named_hardware: "Hardware | None") -> "Comparison":
    """Plans the job for the devices that made a profile, and sets the plan beside it.

    `named_hardware` stands for those devices if the catalogue does not have them.
    """
    from oarlock import cost, profiler
    from oarlock.cost.devices import for_device
    from oarlock.embedding import Embedding

    profile = profiler.read(path)
    name = profile.device_name or "an unnamed device"
    hardware = cost.hardware("local") if name == "CPU" else for_device(name)
    if hardware is None:
        hardware = named_hardware
    if hardware is None:
        raise ValueError(f"{profile.path} is from {name}. Describe it with --hardware.")
    embedding = Embedding(described.features)
    plan = embedding.plan(described.traffic, hardware=hardware, devices=len(profile.devices))
    return cost.compare(plan, profile)


def _json_of(plans: "Sequence[Plan]", is_sweep: bool, comparison: "Comparison | None") -> str:
    if is_sweep:
        report = {"version": _SWEEP_JSON_VERSION, "plans": [plan.to_dict() for plan in plans]}
    else:
        report = plans[0].to_dict()
    report["comparison"] = None if comparison is None else comparison.to_dict()
    return json.dumps(report)
