"""`serve`: score users over HTTP as their events arrive."""

from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from clickheat.api.common import parse_options
from clickheat.api.configuration import ServeConfig
from clickheat.core.configuration import InputConfig
from clickheat.core.durations import format_duration
from clickheat.core.errors import ClickheatError
from clickheat.core.files import resolve_local_path
from clickheat.core.progress import log
from clickheat.data.shards.shards import Shards
from clickheat.inference.run import Run, resolve_run


@parse_options
def serve(run: Run | str | Path, *, config: ServeConfig) -> None:
    """Handle requests until interrupted. The reading options apply to `history`."""
    try:
        from clickheat.applications.server.app import create_app
        from clickheat.applications.server.history_import import enable_raw_ids
        from clickheat.applications.server.listener import bind_socket, run_app
        from clickheat.applications.server.scorer import check_servable
        from clickheat.applications.server.service import ScoringService
        from clickheat.applications.server.store import EventStore
    except ModuleNotFoundError as error:
        raise ClickheatError(f"Serving needs {error.name}. In the checkout, run: pip install '.[serve]'") from error

    default_state = "clickheat.state" if isinstance(run, Run) else f"{Path(run).resolve()}.state"
    state_directory = Path(config.state or default_state)
    with bind_socket(config.host, config.port, config.token) as listener:
        run = resolve_run(run)
        check_servable(run)
        with closing(EventStore(state_directory)) as store:
            with _open_history(enable_raw_ids(run), config, state_directory) as history:
                service = ScoringService(run, store, history)
            listener.listen()  # before the address is logged, so that a client can connect as soon as it appears
            host = f"[{config.host}]" if ":" in config.host else config.host
            address = f"http://{host}:{listener.getsockname()[1]}"
            log.info(f"Events are kept in {state_directory} for {format_duration(service.retention_us)}.")
            log.info(f"Serving {run.model.name} on {address}; see {address}/docs. Stop with Ctrl+C.")
            run_app(create_app(service, config.token), listener)


def _open_history(run: Run, config: ServeConfig, state_directory: Path) -> AbstractContextManager[Shards | None]:
    """Open `config.history`, if any. Temporary files go beside `state_directory` by default."""
    if config.history is None:
        return nullcontext()
    scratch = config.sharding.scratch or resolve_local_path(state_directory).parent
    sharding = replace(config.sharding, scratch=scratch)
    input_config = InputConfig(reading=config.reading, sharding=sharding, validation=config.validation)
    return run.open_events(config.history, input_config)
