"""Refuses a flag that is given twice, where the parser alone would keep the last value."""

import copy
from typing import Any, TypeAlias

from typer.core import TyperCommand

#: A context or a parameter of Click. Newer versions of Typer keep their classes private.
_ClickObject: TypeAlias = Any


class Command(TyperCommand):
    """The class of every subcommand. Repeating a flag with the same value does no harm."""

    def parse_args(self, ctx: _ClickObject, args: list[str]) -> list[str]:
        single_valued = [parameter for parameter in self.params if _takes_one_value(parameter)]
        # A copy of the command in which every flag may repeat shows all that was typed.
        tolerant = copy.copy(self)
        tolerant.params = [
            _repeatable(parameter) if parameter in single_valued else parameter
            for parameter in self.params
        ]
        typed, *_ = tolerant.make_parser(ctx).parse_args(list(args))
        for option in single_valued:
            values = list(dict.fromkeys(typed.get(option.name) or ()))
            if len(values) > 1:
                raise ValueError(
                    f"{option.opts[0]} takes one value, but is given as {values[0]!r} and as "
                    f"{values[1]!r}. Keep one of them."
                )
        return super().parse_args(ctx, args)


def _takes_one_value(parameter: _ClickObject) -> bool:
    return parameter.param_type_name == "option" and not (parameter.is_flag or parameter.multiple)


def _repeatable(option: _ClickObject) -> _ClickObject:
    option = copy.copy(option)
    option.multiple = True
    return option
