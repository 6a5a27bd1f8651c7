"""Small dump directories for tests. Dumps and logs are written as plain text, not by the code under test."""

import shutil

import numpy as np

import nndump
from nndump import DataType, Graph, Layer, Port, TensorInfo
from tests.paths import SAMPLES


def copy_sample(name, target, *without):
    return shutil.copytree(SAMPLES / name, target, ignore=shutil.ignore_patterns(*without))


def write_dump(path, values):
    values = np.asarray(values)
    rows = "".join("".join(f"{value:g} " for value in row) + "\n" for row in values.reshape(len(values), -1))
    shape = ",".join(map(str, values.shape))
    explanation = (
        "Each line contains the data of each of the elements of dimension0. In NCHW and NHWC, each line will be a batch"
    )
    path.write_text(f"# Number of elements {values.size}\n# Shape [{shape}]\n{explanation}\n\n{rows}\n")


def floats(*shape):
    return TensorInfo(shape, DataType.FLOAT32)


def fan_out(width, *output_shapes, function="ReLu"):
    """Input [1,width], an activation, and a reshape of that for each output."""
    layers = [
        Layer(0, "Input", "Input_0", (), (floats(1, width),), {"binding": 0}),
        Layer(1, "Activation", "", (Port(0),), (floats(1, width),), {"function": function, "a": 0.0, "b": 0.0}),
    ]
    for index, shape in enumerate(output_shapes or [(width, 1)]):
        layers.append(Layer(len(layers), "Reshape", "", (Port(1),), (floats(*shape),), {"shape": shape}))
        layers.append(Layer(len(layers), "Output", f"Output_{index}", (Port(len(layers) - 1),), (), {"binding": index}))
    return Graph(layers)


def export(directory, graph, model=None, dot=None):
    """The graph's .armnn and .dot, under these prefixes. None leaves a file out."""
    recorder = nndump.Recorder(directory / "scratch")
    recorder.rename(recorder.export(graph))
    for prefix, ending in ((model, "network.armnn"), (dot, "networkgraph.dot")):
        if prefix is not None:
            (recorder.directory / f"0_{ending}").rename(directory / f"{prefix}_{ending}")
    shutil.rmtree(recorder.directory)


def request(directory, prefix, width):
    """Dumps that fit `fan_out(width)`."""
    write_dump(directory / f"{prefix}.dump_Input0.dump", np.ones((1, width)))
    write_dump(directory / f"{prefix}.dump_Output0.dump", np.ones((width, 1)))


def problems(capture):
    return [*capture.problems, *(problem for network in capture.networks for problem in network.problems)]


def blocking(capture):
    return [problem.message for problem in problems(capture) if problem.blocking]
