"""Convert option declarations to Typer flags."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Annotated, Any, get_args

import typer

from clickheat.core.options import Config, Option


def add_flags(command: Callable[..., None], config_type: type[Config]) -> Callable[..., None]:
    """Wrap `command` for Typer, with a flag for each option of `config_type` in place of its `**options`.

    `command` receives only the options that the user passed.
    """
    *named_parameters, _ = signature(command).parameters.values()
    parameters = [_to_flag(parameter) for parameter in [*named_parameters, *config_type.list_parameters()]]

    def call_command(**values: object) -> None:
        command(**{name: value for name, value in values.items() if value is not None})

    call_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command


def _to_flag(parameter: Parameter) -> Parameter:
    """Replace the `Option` in the annotation of `parameter` with Typer's. Other parameters are returned unchanged."""
    annotation, option = get_args(parameter.annotation)
    if not isinstance(option, Option):
        return parameter
    name = parameter.name.replace("_", "-")
    flag = option.flag or f"--{name}"
    if parameter.default is True:
        flag += f"/--no-{name}"
    typer_option = typer.Option(
        flag,
        help=_format_help(option, name, parameter.default),
        metavar=option.repeated_metavar,
        envvar=option.envvar,
        show_default=False,
    )
    value_type = list[str] if option.repeated_metavar else _get_value_type(annotation)
    return parameter.replace(annotation=Annotated[value_type | None, typer_option], default=None)


def _get_value_type(annotation: Any) -> Any:
    """Return bool, int or float if `annotation` allows only that type, and otherwise str, which the API parses."""
    value_types = set(get_args(annotation) or [annotation]) - {NoneType}
    return value_types.pop() if value_types in ({bool}, {int}, {float}) else str


def _format_help(option: Option, name: str, default: object) -> str:
    help_text = f"{option.help} May be repeated." if option.repeated_metavar else option.help
    if default is None:
        default = option.default_help
    if default is None or default is False:
        return help_text
    return f"{help_text} [default: {name if default is True else default}]"
