"""Derive the task, the heatmap layout and the read plan from a configuration."""

from clickheat.core.configuration import DEFAULT_HORIZON, HeatmapConfig, ReadConfig
from clickheat.core.durations import parse_duration
from clickheat.data.ingest.columns import parse_extra_attributes
from clickheat.data.ingest.events import Events, ReadPlan
from clickheat.data.ingest.label_tables import read_labels
from clickheat.heatmap.adaptive import AdaptiveLayout
from clickheat.heatmap.classic import ClassicLayout
from clickheat.heatmap.fine import FineLayout
from clickheat.heatmap.layout import Layout
from clickheat.heatmap.measures import get_measure_column, parse_measures
from clickheat.heatmap.renderer import make_layout
from clickheat.tasks.label_task import LabelTask
from clickheat.tasks.outcome_task import OutcomeTask
from clickheat.tasks.registry import make_task
from clickheat.tasks.target_task import TargetTask
from clickheat.tasks.targets import Target
from clickheat.tasks.task import Task

# The columns that readers fill from fields of any name. A target reads any other column as an attribute.
STANDARD_COLUMNS = ("user", "time", "event", "item", "value", "account", "category", "source", "device", "country")


def get_task(config: HeatmapConfig) -> Task:
    """Return the task of `config`, without reading any labels. An invalid option raises ClickheatError."""
    lookback = _make_base_layout(config).lookback
    if config.target:
        target = Target.parse(config.target, config.target_where)
        return TargetTask(target=target, horizon=parse_duration(config.horizon or DEFAULT_HORIZON), lookback=lookback)
    if config.labels is not None:
        horizon = parse_duration(config.horizon) if config.horizon else 0
        return LabelTask(horizon=horizon, lookback=lookback if config.lookback else 0)
    return make_task(config.moments, config.horizon, lookback)


def load_task(config: HeatmapConfig, metadata: Events) -> Task:
    """Return the task of `config` with any labels, after checking it against the `metadata` of the events."""
    task = get_task(config)
    task.check_events(metadata)
    if isinstance(task, LabelTask) and config.labels is not None:
        return task.with_labels(read_labels(config.labels, metadata.plan))
    return task


def get_layout(config: HeatmapConfig, task: Task) -> Layout:
    """Return the layout of `config` for the fitted `task`."""
    if not isinstance(task, OutcomeTask) or config.bins:
        return _make_base_layout(config).with_history(task.min_history)
    if config.layout_name == ClassicLayout.name:
        return ClassicLayout(lookback=task.bin_edges[-1], bin_edges=task.bin_edges)
    return AdaptiveLayout.from_bin_edges(task.bin_edges)


def _make_base_layout(config: HeatmapConfig) -> Layout:
    lookback = None if config.lookback is None else parse_duration(config.lookback)
    has_task_bins = not config.is_conversion and not config.bins and config.layout_name == ClassicLayout.name
    return make_layout(FineLayout.name if has_task_bins else config.layout_name, lookback, config.bins)


def make_read_plan(read_config: ReadConfig, heatmap_config: HeatmapConfig) -> ReadPlan:
    """Return the plan of `read_config`, with the columns of the measures and the target added to its attributes."""
    plan: ReadPlan = read_config.to_plan()
    measure_columns = [get_measure_column(measure) for measure in parse_measures(heatmap_config.measures)]
    target_columns = (
        Target.parse(heatmap_config.target, heatmap_config.target_where).columns if heatmap_config.target else []
    )
    extra_columns = [column for column in measure_columns if column != "value"]
    extra_columns += [column for column in target_columns if column not in STANDARD_COLUMNS]
    if extra_columns:
        plan["attributes"] = ",".join(dict.fromkeys([*parse_extra_attributes(plan), *extra_columns]))
    return plan
