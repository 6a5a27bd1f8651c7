"""The one way to ask any device for a run. It makes up for what a device lacks, and types what comes back."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nndump.capture.feeding import fitting_shape
from nndump.core import Array, Tensor, TensorInfo
from nndump.core.wording import count
from nndump.devices.base import (
    Device,
    LayerDevice,
    Run,
    SequenceDevice,
    SetupError,
    UnfitOutputs,
    no_layer_values,
    no_sequences,
    read_model,
    read_model_for,
    resizes,
)
from nndump.formats.models import entered_at, sized_model


def keeps_state(device: Device) -> bool:
    """Whether it can run several requests in order on one loaded model."""
    return isinstance(device, SequenceDevice) and getattr(device, "sequences", True)


def infer(
    device: Device, model: Path, inputs: Sequence[Tensor], *, signature: str | None = None, layers: bool = False
) -> Run:
    """One request, begun afresh. Where the model leaves sizes open, the inputs may have others than it stores."""
    path, outputs = _prepared(device, entered_at(model, signature), inputs)
    if not layers:
        return _typed(device.run(path, inputs), device, model, outputs)
    if not isinstance(device, LayerDevice):
        raise no_layer_values(device.name)
    return _typed(device.run_layers(path, inputs), device, model, outputs)


def infer_in_order(
    device: Device, model: Path, requests: Sequence[Sequence[Tensor]], *, signature: str | None = None
) -> list[Run]:
    """On one freshly loaded model, so that each request finds the state that the last one left."""
    if len(requests) < 2:
        return [infer(device, model, inputs, signature=signature) for inputs in requests]
    if not (isinstance(device, SequenceDevice) and keeps_state(device)):
        raise no_sequences(device.name)
    path, outputs = _prepared(device, entered_at(model, signature), requests[0])
    runs = device.run_sequence(path, requests)
    if len(runs) != len(requests):
        raise SetupError(f"{device.name}: gave {count(len(runs), 'run')} for {len(requests)} requests.")
    return [_typed(run, device, model, outputs) for run in runs]


def _prepared(device: Device, model: Path, inputs: Sequence[Tensor]) -> tuple[Path, Sequence[TensorInfo]]:
    """The file to give it, and what the outputs should be."""
    graph = read_model_for(device, model)
    sized = sized_model(model, graph, [tensor.shape for tensor in inputs], stacks=False)
    graph = graph if sized == model else read_model(sized)
    return model if resizes(device) else sized, graph.bound_infos("Output")


def _typed(run: Run, device: Device, model: Path, infos: Sequence[TensorInfo]) -> Run:
    """A device of the user's own may give bare arrays of stored values, or too few."""
    if len(run.outputs) != len(infos):
        gave = f"gave {count(len(run.outputs), 'output')}, but {model.name} has {len(infos)}"
        raise UnfitOutputs(f"{device.name}: {gave}; return each one, in the model's order.")
    outputs = tuple(map(_as_stored, run.outputs, infos))
    misshapen = {
        index: info.known_shape
        for index, (tensor, info) in enumerate(zip(outputs, infos, strict=True))
        if info.known_shape and fitting_shape(tensor.shape, info) is None
    }
    return replace(run, outputs=outputs, misshapen=misshapen)


def _as_stored(output: Tensor | Array, info: TensorInfo) -> Tensor:
    tensor = output if isinstance(output, Tensor) else Tensor(output)
    is_stored = info.dtype is not None and tensor.data.dtype == info.dtype.numpy
    if is_stored and info.quantization and not tensor.info.quantization:
        return Tensor(tensor.data, replace(info, shape=tensor.shape))
    return tensor
