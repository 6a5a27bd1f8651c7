"""A worker that serves from forks, with an engine that fails as its input says."""

import os
import sys

import numpy as np
import pytest

from nndump.core import Tensor
from nndump.devices import Crash, Hang
from nndump.devices.worker.device import Runtime, WorkerDevice
from tests.tflite_builder import Builder

ENGINE = """
import os, time
import numpy as np

class Engine:
    placement = {"on_cpu": []}

    def load(self, content):
        return self

    def run(self, inputs, keep):
        {0: tuple, 1: os.abort, 2: lambda: 1 / 0, 3: lambda: time.sleep(60)}[inputs[0].flat[0]]()
        return {"outputs": [np.array([os.getpid(), os.getppid()], np.float32)]}
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_each_failure_gets_a_fresh_fork_of_one_process_and_a_hang_ends_that_too(tmp_path):
    class Forking(WorkerDevice):
        runtime, formats = Runtime("Toy", str(tmp_path / "engine.py"), ""), (".tflite",)

    (tmp_path / "engine.py").write_text(ENGINE)
    net, device = Builder(), Forking("toy", None, 30, {}, installed=True)
    x = net.input(2)
    model, device._slow_imports = net.save(tmp_path / "m.tflite", net.add(x, x)), ["numpy"]

    def run(order):
        return device.run(model, [Tensor(np.full(2, order, np.float32))]).outputs[0].data.astype(int).tolist()

    seen = [run(0)]
    for order, words in ((1, "SIGABRT"), (2, "division by zero")):
        with pytest.raises(Crash, match=words):
            run(order)
        seen.append(run(0))
    forks, parents = map(set, zip(*seen, strict=True))
    assert (len(forks), len(parents), os.getpid() in parents) == (3, 1, False)
    device.timeout = 0.2
    with pytest.raises(Hang):
        run(3)
    with pytest.raises(ProcessLookupError):
        os.kill(parents.pop(), 0)
    device.close()
