"""What the public functions share: option parsing, output protection and result formatting."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from inspect import signature
from keyword import iskeyword
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from clickheat.api.configuration import DirectoryConfig
from clickheat.core.files import resolve_local_path
from clickheat.core.manifest import DirectoryKind
from clickheat.core.options import Config, check_option_names
from clickheat.core.outputs import OutputGuard

if TYPE_CHECKING:
    import pandas as pd


def parse_options[T](function: Callable[..., T]) -> Callable[..., T]:
    """Replace the last parameter of `function`, `config`, with a keyword for each of its options.

    This is where a call's options are parsed. `help()` and notebooks show the expanded signature.
    """
    declared_signature = signature(function)
    *named_parameters, config_parameter = declared_signature.parameters.values()
    config_type: type[Config] = config_parameter.annotation
    option_parameters = config_type.list_parameters()
    option_names = [parameter.name for parameter in option_parameters]
    public_signature = declared_signature.replace(parameters=named_parameters + option_parameters)

    @wraps(function)
    def call_with_config(*args: Any, **keywords: Any) -> T:
        # An option whose name Python reserves, such as `for`, is declared with a trailing underscore.
        keywords = {f"{name}_" if iskeyword(name) else name: value for name, value in keywords.items()}
        check_option_names(keywords, public_signature.parameters)
        arguments = public_signature.bind(*args, **keywords).arguments
        options = {name: arguments.pop(name) for name in option_names if name in arguments}
        if "scratch" in option_names and not options.get("scratch") and arguments.get("out") is not None:
            options["scratch"] = resolve_local_path(arguments["out"]).parent  # /tmp is often small, or in memory
        return function(**arguments, config=config_type.from_options(options))

    call_with_config.__signature__ = public_signature  # type: ignore[attr-defined]
    return call_with_config


def make_output_guard(config: Config, *inputs: object) -> OutputGuard:
    """Return a guard that protects `inputs` and the input files that `config` names."""
    force = isinstance(config, DirectoryConfig) and config.force
    return OutputGuard(*inputs, *config.iter_inputs(), force=force)


def open_optional_directory(
    out: str | Path | None, kind: DirectoryKind, config: DirectoryConfig, *inputs: object
) -> AbstractContextManager[Path | None]:
    """Open the output directory `out` as `OutputGuard.open_directory` does, or yield None if `out` is None."""
    return nullcontext() if out is None else make_output_guard(config, *inputs).open_directory(out, kind)


def attach_summary(table: pl.DataFrame, lines: Iterable[str]) -> "pd.DataFrame":
    """Convert `table` to pandas, with the `lines` that the command prints in `attrs["summary"]`."""
    frame = table.to_pandas()
    frame.attrs["summary"] = "\n".join(lines)
    return frame
