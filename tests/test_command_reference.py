"""Holds docs/reference/command.md to the command's help. Run this file to write that anew."""

from pathlib import Path

import typer

from oarlock.cli import _app

PAGE = Path(__file__).parent.parent / "docs/reference/command.md"
OPENING = """\
# Command reference

<!-- Written by `python tests/test_command_reference.py`. Edit the help in src/oarlock/cli. -->

This page has the text of `oarlock COMMAND --help` for every command. `oarlock --version` prints the
version. [Training with the command](../guides/training.md) explains how the commands work together.
"""


def leaves(path, group):
    """Each command that does something, under its whole name."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from leaves(f"{path} {name}", command)
        else:
            yield f"{path} {name}", command


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar + "..." * (parameter.nargs < 0)
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar}"


def row(parameter):
    assert parameter.help and "None" not in spelling(parameter), parameter.name
    text = parameter.help
    if parameter.required and parameter.param_type_name == "option":
        text += " Required."
    elif parameter.default:
        text += f" The default is `{parameter.default}`."
    return f"| `{spelling(parameter)}` | {text} |"


def usage(path, command):
    words = [path]
    for parameter in sorted(command.params, key=lambda p: p.param_type_name):
        if parameter.required:
            words.append(spelling(parameter))
        elif parameter.param_type_name == "argument":
            words.append(f"[{spelling(parameter)}]")
    if any(p.param_type_name == "option" and not p.required for p in command.params):
        # `launch` passes all that follows its script on to the script.
        is_last = command.context_settings.get("allow_interspersed_args", True)
        words.insert(len(words) if is_last else 1, "[FLAGS]")
    return " ".join(words)


def reference():
    commands = dict(leaves("oarlock", typer.main.get_command(_app)))
    lines = [OPENING, "| Command | What it does |", "|---|---|"]
    for path, command in commands.items():
        lines.append(f"| [`{path}`](#{path.replace(' ', '-')}) | {command.help.splitlines()[0]} |")
    for path, command in commands.items():
        lines += [f"\n## {path}\n", f"```text\n{usage(path, command)}\n```\n", f"{command.help}\n"]
        lines += ["| Argument | Meaning |", "|---|---|"]
        lines += map(row, sorted(command.params, key=lambda p: p.param_type_name))
    return "\n".join(lines) + "\n"


def test_the_command_reference_is_current():
    advice = "Write it anew with `python tests/test_command_reference.py`."
    assert PAGE.read_text("utf-8") == reference(), advice


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
