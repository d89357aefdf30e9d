import pytest
import typer

from oarlock.cli import _app


def single_valued(path, command):
    for parameter in command.params:
        if parameter.param_type_name == "option" and not (parameter.is_flag or parameter.multiple):
            yield path, parameter.opts[0]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from single_valued([*path, name], subcommand)


def test_no_flag_of_any_command_drops_one_of_two_values(oarlock):
    flags = list(single_valued([], typer.main.get_command(_app)))
    assert (["train"], "--weight") in flags and (["profile", "capture"], "--out") in flags
    for path, flag in flags:
        error = oarlock(
            *path, flag, "1", f"{flag}=2" if flag.startswith("--") else f"{flag}2", status=2
        ).err
        assert f"{flag} takes one value, but is given as '1' and as '2'" in error


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "absent.csv", "--label=y", "--label=y", "--ignore=a", "--ignore=b", "--out=run"],
        ["launch", "absent.py", "--devices=1", "--devices=2"],
    ],
)
def test_a_repeat_that_loses_nothing_is_accepted(oarlock, arguments):
    assert "There is no file" in oarlock(*arguments, status=2).err
