"""Refuses a flag that is given twice, where the parser alone would keep the last value."""

import copy
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Every subcommand is of this class. Repeating a flag with the same value does no harm."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [option for option in self.params if _takes_one_value(option)]
        # A copy of the command in which every flag may repeat shows all that was typed.
        tolerant = copy.copy(self)
        tolerant.params = [_repeatable(own) if own in single else own for own in self.params]
        typed = tolerant.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            values = list(dict.fromkeys(typed.get(option.name) or ()))
            if len(values) > 1:
                raise ValueError(
                    f"{option.opts[0]} takes one value, but is given as {values[0]!r} and as "
                    f"{values[1]!r}. Keep one of them."
                )
        return super().parse_args(ctx, args)


def _takes_one_value(parameter: Any) -> bool:
    return parameter.param_type_name == "option" and not (parameter.is_flag or parameter.multiple)


def _repeatable(option: Any) -> Any:
    option = copy.copy(option)
    option.multiple = True
    return option
