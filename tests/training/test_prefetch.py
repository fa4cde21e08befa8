"""The prefetching that CUDA training uses, enabled here on any device."""

import threading

import pytest
import torch

import clickheat
from clickheat.training import dataloaders
from clickheat.training.dataloaders import HeatmapBatch


@pytest.fixture(scope="module")
def valid_loader(shop_events):
    return clickheat.dataloaders(shop_events, bs=2).valid


@pytest.fixture
def render_threads(monkeypatch):
    """Enable prefetching, and return a list that receives the thread of each chunk's rendering."""
    threads = []
    render_chunk = HeatmapBatch.from_examples

    def record_and_render(examples):
        threads.append(threading.current_thread())
        return render_chunk(examples)

    monkeypatch.setattr(HeatmapBatch, "from_examples", record_and_render)
    monkeypatch.setattr(dataloaders, "PREFETCH_DEVICE_TYPES", ("cpu", "cuda"))
    return threads


def test_prefetched_batches_equal_sequential_batches(valid_loader, render_threads, monkeypatch):
    prefetched_batches = list(valid_loader)
    assert len(render_threads) > 2
    assert threading.current_thread() not in render_threads
    monkeypatch.setattr(dataloaders, "PREFETCH_DEVICE_TYPES", ())
    torch.testing.assert_close(prefetched_batches, list(valid_loader), rtol=0, atol=0)


def test_closing_iterator_stops_prefetch_and_joins_thread(valid_loader, render_threads):
    batches = iter(valid_loader)
    next(batches)
    batches.close()
    assert len(render_threads) <= 2
    assert not render_threads[0].is_alive()


def test_render_error_propagates_to_consumer(valid_loader, render_threads, monkeypatch):
    def raise_memory_error(examples):
        raise MemoryError

    monkeypatch.setattr(HeatmapBatch, "from_examples", raise_memory_error)
    with pytest.raises(MemoryError):
        list(valid_loader)
