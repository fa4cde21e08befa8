"""Export PyTorch modules to ONNX graphs with the outputs `logit` and `embedding`."""

import copy

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn.functional import linear

from clickheat.core.errors import ClickheatError
from clickheat.dataset.examples import Examples
from clickheat.models.networks.classifier import Classifier
from clickheat.models.networks.inputs import CONTEXT_INPUT, HEATMAP_INPUT, SUMMARY_INPUT, build_network_inputs
from clickheat.models.networks.predictor import NetworkModel

# The two batch sizes differ, so that verification detects a graph that works for one size only.
TRACE_BATCH_SIZE = 7
VERIFICATION_BATCH_SIZE = 32
LOGIT_TOLERANCE = 1e-3  # absolute and relative, between PyTorch and ONNX Runtime
MAX_REASON_LENGTH = 300  # characters of an exporter's error that a message quotes

_graph_cache: dict[str, bytes] = {}  # architecture -> serialized ONNX graph


class PanelInputWrapper(nn.Module):
    """A Classifier whose body has `forward_panels`, as a function of the context, the summary and the panels."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.body = classifier.body
        # The side targets are dropped. Their number varies, which would prevent the reuse of a cached graph.
        self.weight = nn.Parameter(classifier.head.weight[:1].clone())
        self.bias = nn.Parameter(classifier.head.bias[:1].clone())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.body.forward_panels(*inputs)  # type: ignore[operator]
        return linear(embedding, self.weight, self.bias)[:, 0], embedding


class HeatmapInputWrapper(nn.Module):
    """Any module that returns logits. The embedding is the input of the last Linear called, or else the logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        linear_inputs: list[Tensor] = []

        def record_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            linear_inputs.append(arguments[0])

        linear_layers = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        hooks = [layer.register_forward_pre_hook(record_input) for layer in linear_layers]
        try:
            logits = self.module(*inputs)
        finally:
            for hook in hooks:
                hook.remove()
        embedding = linear_inputs[-1] if linear_inputs else logits
        logit = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        return logit, embedding.flatten(1).clone()


def export_network(name: str, modules: list[nn.Module], examples: Examples) -> NetworkModel:
    """Export the ensemble `modules` as one model, and verify on a sample of `examples` that it matches PyTorch."""
    wrapper_class, input_names = _select_wrapper(modules[0], examples)
    export_graph = _export_with_cached_graph if wrapper_class is PanelInputWrapper else _trace_graph
    trace_examples = _take_evenly_spaced(examples, TRACE_BATCH_SIZE)
    verification_examples = _take_evenly_spaced(examples, VERIFICATION_BATCH_SIZE)
    try:
        wrappers = [wrapper_class(copy.deepcopy(module)).cpu().eval() for module in modules]
        graphs = [export_graph(wrapper, build_network_inputs(trace_examples, input_names)) for wrapper in wrappers]
        model = NetworkModel(name, graphs)
        expected_logits = _predict_with_torch(wrappers, build_network_inputs(verification_examples, input_names))
        actual_logits = model.predict_logits(verification_examples)
    except Exception as error:  # a user's module can raise anything, in PyTorch, the exporter or ONNX Runtime
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0]
        raise _make_export_error(name, f"{type(cause).__name__}: {first_line[:MAX_REASON_LENGTH]}") from error
    if not np.isfinite(expected_logits).all():
        raise ClickheatError(f"{name} returns NaN or infinite logits. Train it again with a lower learning rate.")
    if not np.allclose(actual_logits, expected_logits, rtol=LOGIT_TOLERANCE, atol=LOGIT_TOLERANCE):
        raise _make_export_error(name, f"the ONNX logits differ from PyTorch's by more than {LOGIT_TOLERANCE}")
    return model


def _select_wrapper(module: nn.Module, examples: Examples) -> tuple[type, list[str]]:
    """Return the wrapper class for `module`, and the names of the graph's inputs."""
    if not isinstance(module, Classifier):
        return HeatmapInputWrapper, [HEATMAP_INPUT]
    if not hasattr(module.body, "forward_panels"):
        return HeatmapInputWrapper, [HEATMAP_INPUT, CONTEXT_INPUT, SUMMARY_INPUT]
    return PanelInputWrapper, [CONTEXT_INPUT, SUMMARY_INPUT, *examples.encoder.renderer.layout.panels]


def _take_evenly_spaced(examples: Examples, moment_count: int) -> Examples:
    return examples.take_rows(np.linspace(0, len(examples) - 1, moment_count, dtype=int))


@torch.inference_mode()
def _predict_with_torch(wrappers: list[nn.Module], inputs: dict[str, np.ndarray]) -> np.ndarray:
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    return torch.stack([wrapper(*tensors)[0] for wrapper in wrappers]).mean(0).numpy()


def _make_export_error(name: str, reason: str) -> ClickheatError:
    return ClickheatError(
        f"{name} cannot be exported to ONNX, so it cannot be saved in a run ({reason}). Its forward method must use "
        "only torch operations, accept any batch size, be deterministic, and not branch on its input's values."
    )


def _export_with_cached_graph(module: nn.Module, inputs: dict[str, np.ndarray]) -> bytes:
    """Return the graph of `module`'s architecture with its weights. Tracing takes seconds, so the graph is cached."""
    architecture = repr([module, {name: array.shape for name, array in inputs.items()}])
    if architecture not in _graph_cache:
        # Optimization would rename the weights, which are matched by name below.
        _graph_cache[architecture] = _trace_graph(module, inputs, optimize=False)
    model_proto = onnx.load_from_string(_graph_cache[architecture])
    state_dict = module.state_dict()
    for initializer in model_proto.graph.initializer:
        if initializer.name in state_dict:
            initializer.CopyFrom(numpy_helper.from_array(state_dict[initializer.name].numpy(), initializer.name))
    return model_proto.SerializeToString()


def _trace_graph(module: nn.Module, inputs: dict[str, np.ndarray], optimize: bool = True) -> bytes:
    program = torch.onnx.export(
        module,
        tuple(torch.from_numpy(np.ascontiguousarray(array)) for array in inputs.values()),
        input_names=list(inputs),
        output_names=["logit", "embedding"],
        dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),),
        optimize=optimize,
        verbose=False,
    )
    assert program is not None
    model_proto = program.model_proto
    for node in model_proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local file paths
    return model_proto.SerializeToString()
