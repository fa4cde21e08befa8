from .core.errors import ClickheatError as ClickheatError
