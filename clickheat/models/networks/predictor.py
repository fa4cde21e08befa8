"""Run trained networks with ONNX Runtime, without importing torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime

from clickheat.core.threads import map_slices
from clickheat.dataset.examples import Examples
from clickheat.models.base import Model, ModelConfig
from clickheat.models.networks.inputs import HEATMAP_INPUT, build_network_inputs

BATCH_SIZE = 256  # heatmaps that stay in the CPU cache between rendering and inference
IMAGE_BATCH_SIZE = 16  # the same limit for image networks, whose feature maps are larger
EXECUTION_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")  # in order of preference

onnxruntime.disable_telemetry_events()  # for a caller who imported it before clickheat set ORT_DISABLE_TELEMETRY


@dataclass(frozen=True, eq=False, repr=False)
class NetworkModel(Model):
    """An ensemble of one or more networks, whose logits are averaged."""

    has_embeddings = True

    graphs: list[bytes]  # a serialized ONNX graph for each member

    def predict_logits(self, examples: Examples) -> np.ndarray:
        return _run_sessions(self._sessions, "logit", examples).mean(1)

    def compute_embeddings(self, examples: Examples) -> np.ndarray:
        """Return the last member's embeddings or, for a daily task, those of all members concatenated.

        The members of a daily model are trained on few converting users, so they differ more.
        """
        sessions = self._sessions[-1:] if examples.encoder.task.is_session_level else self._sessions
        embeddings = _run_sessions(sessions, "embedding", examples)
        return embeddings.reshape(len(embeddings), len(sessions) * embeddings.shape[2])

    def save(self, directory: Path) -> ModelConfig:
        file_names = [f"{self.name}-{member_index + 1}.onnx" for member_index in range(len(self.graphs))]
        for file_name, graph in zip(file_names, self.graphs, strict=True):
            (directory / file_name).write_bytes(graph)
        return {"kind": "network", "name": self.name, "files": file_names}

    @classmethod
    def load(cls, config: ModelConfig, directory: Path) -> Self:
        """Restore the model that `save` wrote to `directory`."""
        return cls(config["name"], [(directory / file_name).read_bytes() for file_name in config["files"]])

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached sessions, which cannot be pickled for a Dask worker."""
        return {"name": self.name, "graphs": self.graphs}

    @cached_property
    def _sessions(self) -> list[onnxruntime.InferenceSession]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the operators are too small to parallelize; batches run in parallel instead
        providers = [name for name in EXECUTION_PROVIDERS if name in onnxruntime.get_available_providers()]
        return [onnxruntime.InferenceSession(graph, options, providers) for graph in self.graphs]


def _run_sessions(sessions: list[onnxruntime.InferenceSession], output_name: str, examples: Examples) -> np.ndarray:
    """Return the output `output_name` of each of `sessions`, with shape (moments, sessions, ...)."""
    if not len(examples):
        output_shape = next(output.shape for output in sessions[0].get_outputs() if output.name == output_name)
        return np.empty((0, len(sessions), *output_shape[1:]), np.float32)

    context = examples.encode_context()
    input_names = [graph_input.name for graph_input in sessions[0].get_inputs()]

    def run_batch(moment_slice: slice) -> np.ndarray:
        inputs = build_network_inputs(examples, input_names, moment_slice, context)
        return np.stack([session.run([output_name], inputs)[0] for session in sessions], axis=1)

    batch_size = IMAGE_BATCH_SIZE if HEATMAP_INPUT in input_names else BATCH_SIZE
    return np.concatenate(map_slices(run_batch, len(examples), batch_size))
