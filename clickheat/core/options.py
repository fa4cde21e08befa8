"""Declare options as the fields of frozen dataclasses, and parse keyword arguments into them.

A field of a configuration is either an option, annotated with `Option`, or a nested configuration. The Python keyword,
the command-line flag and its help are all derived from that one declaration.

>>> @dataclass(frozen=True, kw_only=True)
... class ExampleConfig(Config):
...     seed: Annotated[int, Option("The random seed.")] = 0
>>> ExampleConfig.from_options({"seed": 7}), ExampleConfig.from_options({"seed": None})
(ExampleConfig(seed=7), ExampleConfig(seed=0))
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from inspect import Parameter
from typing import Annotated, Any, NamedTuple, Self, get_origin


class Option(NamedTuple):
    """The metadata of an option."""

    help: str
    default_help: str | None = None  # describes the behavior when the value is None
    flag: str | None = None  # the command-line flag, if it differs from the field name
    repeated_metavar: str | None = None  # makes the flag repeatable, and names one value in the help
    envvar: str | None = None  # an environment variable that the command line also reads
    is_input: bool = False  # the value names files that are read, which no output may overwrite


@dataclass(frozen=True, kw_only=True)
class Config:
    """The base class of configurations."""

    # The names of the options that the caller passed, including those equal to their default.
    explicit_options: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Parse the flat keyword arguments `options`. None selects the default, and an unknown name is a TypeError."""
        check_option_names(options, [parameter.name for parameter in cls.list_parameters()])
        return cls._build_nested({name: value for name, value in options.items() if value is not None})

    @classmethod
    def list_parameters(cls) -> list[Parameter]:
        """Return a keyword-only parameter for each option, including those of nested configurations."""
        parameters = []
        for config_field in fields(cls):
            if nested_type := _get_nested_type(config_field):
                parameters += nested_type.list_parameters()
            elif _get_option(config_field):
                parameter = Parameter(config_field.name, Parameter.KEYWORD_ONLY, default=config_field.default)
                parameters.append(parameter.replace(annotation=config_field.type))
        return parameters

    def iter_inputs(self) -> Iterator[object]:
        """Yield the values of the options that name input files."""
        for config_field in fields(self):
            value = getattr(self, config_field.name)
            option = _get_option(config_field)
            if isinstance(value, Config):
                yield from value.iter_inputs()
            elif option and option.is_input:
                yield value

    @classmethod
    def _build_nested(cls, options: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {}
        explicit_options: set[str] = set()
        for config_field in fields(cls):
            if nested_type := _get_nested_type(config_field):
                values[config_field.name] = nested_type._build_nested(options)
                explicit_options |= values[config_field.name].explicit_options
            elif config_field.name in options:
                values[config_field.name] = options[config_field.name]
                explicit_options.add(config_field.name)
        return cls(**values, explicit_options=frozenset(explicit_options))


def check_option_names(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise TypeError if one of `names` is not in `valid_names`, as Python does for an unknown keyword."""
    if unknown_names := set(names) - set(valid_names):
        raise TypeError(f"Unknown option {min(unknown_names)!r}. The options are: {', '.join(valid_names)}.")


def _get_option(config_field: Field[Any]) -> Option | None:
    annotation: Any = config_field.type
    return annotation.__metadata__[0] if get_origin(annotation) is Annotated else None


def _get_nested_type(config_field: Field[Any]) -> type[Config] | None:
    annotation = config_field.type
    return annotation if isinstance(annotation, type) and issubclass(annotation, Config) else None
