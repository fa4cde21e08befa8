"""Open an export or a rendered directory, and build datasets from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from clickheat.core.configuration import DatasetConfig, Settings, SideTableConfig
from clickheat.core.progress import log
from clickheat.data.ingest.events import Source
from clickheat.data.ingest.side_tables import read_side_tables
from clickheat.data.shards.shards import InMemoryShards, Shards, open_shards
from clickheat.dataset.dataset import Dataset, build_dataset
from clickheat.dataset.rendered import RenderedDirectory, find_rendered_directory
from clickheat.dataset.rendered_dataset import build_rendered_dataset
from clickheat.dataset.settings import get_task, load_task, make_read_plan
from clickheat.dataset.user_sampling import UserSampler


class DatasetLoader:
    """Builds any number of datasets from an export and its side tables, which are read and validated once."""

    def __init__(
        self,
        shards: Shards,
        settings: Settings,
        side_table_config: SideTableConfig,
        rendered: RenderedDirectory | None = None,
    ) -> None:
        self.shards = shards
        self.settings = settings
        self.rendered = rendered
        self.sampler = UserSampler(shards, get_task(settings))
        self.side_tables = read_side_tables(side_table_config, shards.metadata.plan)
        if warning := get_task(settings).warning:
            log.warning(warning)

    def load_dataset(self, with_test_split: bool) -> Dataset:
        """Return the dataset for the loader's settings. A rendered directory keeps its own labels and split."""
        if self.rendered is None:
            return self.load_custom_dataset(self.settings, with_test_split)
        return build_rendered_dataset(self.rendered, self.sampler.select_all_users(), self.settings, self.side_tables)

    def load_custom_dataset(self, settings: Settings, with_test_split: bool) -> Dataset:
        """Return a dataset of the same events for other `settings`. A rendered directory does not fix its split."""
        if self.rendered and settings.labels is None:
            log.info(f"This model's labels are computed from the events, and not read from {self.rendered.labels.path}")
        task = load_task(settings, self.shards.metadata)
        sample = self.sampler.sample_for_task(task, settings.seed)
        return build_dataset(sample, settings, self.side_tables, task=task, with_test_split=with_test_split)


@contextmanager
def open_loader(source: Source, config: DatasetConfig) -> Iterator[DatasetLoader]:
    """Yield a loader for `source`, which is an export or a rendered directory."""
    get_task(config.settings)  # reports an invalid option before the events are read
    if rendered_directory := find_rendered_directory(source):
        rendered = RenderedDirectory.open(rendered_directory)
        settings = rendered.resolve_settings(config)
        events = replace(rendered.events, validation=config.input.validation)
        yield DatasetLoader(InMemoryShards(events), settings, config.input.side_tables, rendered)
        return
    plan = make_read_plan(config.input.reading, config.settings)
    with open_shards(source, plan, config.input.sharding, validation=config.input.validation) as shards:
        log.info(f"Read {shards.event_count:,} events")
        yield DatasetLoader(shards, config.settings, config.input.side_tables)


def load_dataset(source: Source, config: DatasetConfig | None = None, with_test_split: bool = True) -> Dataset:
    """Return the dataset of `source`, which is an export or a rendered directory."""
    with open_loader(source, config or DatasetConfig()) as loader:
        return loader.load_dataset(with_test_split)
