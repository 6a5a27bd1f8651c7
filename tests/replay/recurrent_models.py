"""Builds .tflite models that have state or call subgraphs, and runs them request after request."""

from itertools import count

import numpy as np

from tests.tflite_builder import interpreter
from tests.tflite_writer import Operator, Stored, serialize

BATCH, STEPS, FEATURES, UNITS, PROJECTED = 2, 7, 5, 12, 6
_numbers = count()


def tensor(*shape, dtype=np.float32, scale=None, zero_point=0, **traits):
    scales = (float(np.float32(scale)),) if scale else ()
    return Stored(f"t{next(_numbers)}", np.zeros(shape, dtype), False, scales, zero_point, **traits)


def constant(values, dtype=np.float32, scale=None, zero_point=0):
    """With a `scale`, real values that are quantized."""
    values = np.asarray(values)
    if scale:
        values = (np.round(values / scale) + zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    result = tensor(dtype=dtype, scale=scale, zero_point=zero_point)
    result.data, result.constant = values.astype(dtype), True
    return result


def weights(random, precision, *shape, wide=np.int8):
    values = random.normal(0, 0.45, shape)
    if precision == "float32":
        return constant(values)
    return constant(values, wide, np.abs(values).max() / np.iinfo(wide).max)


def random_inputs(path, requests=1, seed=0):
    random = np.random.default_rng(seed)

    def values(details):
        shape, dtype = details["shape"], np.dtype(details["dtype"])
        if dtype.kind == "f":
            return random.uniform(-1, 1, shape).astype(dtype)
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    return [[values(details) for details in interpreter(path).get_input_details()] for _ in range(requests)]


def litert_requests(path, requests, *, carried, optimized=False):
    """Each request's outputs: from one interpreter if the state is `carried`, or else each from a new one."""
    running, results = None, []
    for inputs in requests:
        if running is None or not carried:
            running = interpreter(path, optimized=optimized)
        for details, values in zip(running.get_input_details(), inputs, strict=True):
            running.set_tensor(details["index"], values)
        running.invoke()
        results.append([running.get_tensor(details["index"]) for details in running.get_output_details()])
    return results


def lstm(path, precision="float32", features=(), *, sequence=True, seed=0, steps=STEPS, **options):
    """`precision` is float32, hybrid or int8. `features` holds any of cifg, peephole, projection and layer_norm."""
    random, integer = np.random.default_rng(seed), precision == "int8"
    size = PROJECTED if "projection" in features else UNITS
    leading = ((steps, BATCH) if options.get("TimeMajor") else (BATCH, steps)) if sequence else (BATCH,)

    def typed(*shape, dtype=np.int8, scale, zero_point=0, **traits):
        quantized = {"dtype": dtype, "scale": scale, "zero_point": zero_point} if integer else {}
        return tensor(*shape, **quantized, **traits)

    def gates(make, wanted=True):
        return [make(gate) if wanted and (gate or "cifg" not in features) else None for gate in range(4)]

    def bias(length, scale):
        return constant(random.normal(0, 0.3, length), *((np.int32, scale) if integer else ()))

    x = typed(*leading, FEATURES, scale=1 / 100, zero_point=9)
    state = {"scale": 1 / 50 if "projection" in features else 1 / 127, "zero_point": -3}
    hidden = {"scale": 1 / 127, "zero_point": -3}
    from_input = gates(lambda gate: weights(random, precision, UNITS, FEATURES))
    from_state = gates(lambda gate: weights(random, precision, UNITS, size))
    peepholes = gates(lambda gate: weights(random, precision, UNITS, wide=np.int16 if integer else np.int8))
    peepholes = [peepholes[gate] if "peephole" in features else None for gate in (0, 1, 3)]
    norms = gates(lambda gate: weights(random, precision if integer else "float32", UNITS, wide=np.int16))
    norms = norms if "layer_norm" in features else [None] * 4

    def bias_scale(gate):
        return integer and (norms[gate].scales[0] / 1024 if norms[gate] else from_input[gate].scales[0] * x.scales[0])

    biases, projection = gates(lambda gate: bias(UNITS, bias_scale(gate))), [None, None]
    if "projection" in features:
        matrix = weights(random, precision, size, UNITS)
        projection = [matrix, bias(size, integer and matrix.scales[0] * hidden["scale"])]
    cell = typed(BATCH, UNITS, dtype=np.int16, scale=2**-11, variable=True)
    inputs = [x, *from_input, *from_state, *peepholes, *biases, *projection]
    inputs += [typed(BATCH, size, **state, variable=True), cell, *norms]
    y = typed(*leading, size, **state)
    inner = [typed(0, dtype=np.int16, scale=2**-12) for _ in range(4)] + [typed(0, **hidden)]
    name = "UNIDIRECTIONAL_SEQUENCE_LSTM" if sequence else "LSTM"
    op = Operator(name, inputs, [y], {"FusedActivationFunction": 4, **options}, inner if integer else [])
    path.write_bytes(serialize([x], [op], [y]))
    return path


def basic_lstm(path, precision):
    """The old kernel with one matrix of weights, which in uint8 is NNAPI's QUANTIZED_16BIT_LSTM."""
    random = np.random.default_rng(0)
    matrix, bias = random.normal(0, 0.4, (4 * UNITS, FEATURES + UNITS)), random.normal(0, 0.3, 4 * UNITS)
    narrow, wide, held = {}, {}, [constant(matrix), constant(bias)]
    if precision == "uint8":
        narrow, wide = {"dtype": np.uint8, "scale": 1 / 128, "zero_point": 128}, {"dtype": np.int16, "scale": 2**-11}
        held = [constant(matrix, np.uint8, 0.01, 120), constant(bias, np.int32, 0.01 / 128)]
    x = tensor(BATCH, FEATURES, **narrow)
    state, cell = tensor(BATCH, UNITS, **narrow, variable=True), tensor(BATCH, UNITS, **wide, variable=True)
    outputs = [tensor(BATCH, UNITS, **narrow), tensor(BATCH, UNITS, **wide)]
    scratch = [tensor(BATCH, FEATURES + UNITS, **narrow), tensor(BATCH, 4 * UNITS, **wide)]
    op = Operator("LSTM", [x, state, *held, cell], outputs + scratch, {"FusedActivationFunction": 4, "KernelType": 1})
    path.write_bytes(serialize([x], [op], outputs))
    return path


def rnn(path, precision, leading, **options):
    random = np.random.default_rng(0)
    x, y = tensor(*leading, FEATURES), tensor(*leading, UNITS)
    held = [weights(random, precision, UNITS, size) for size in (FEATURES, UNITS)] + [weights(random, "float32", UNITS)]
    name = "RNN" if len(leading) == 1 else "UNIDIRECTIONAL_SEQUENCE_RNN"
    op = Operator(name, [x, *held, tensor(BATCH, UNITS, variable=True)], [y], {"FusedActivationFunction": 4, **options})
    path.write_bytes(serialize([x], [op], [y]))
    return path


def svdf(path, precision, rank=2, memory=3):
    random, filters = np.random.default_rng(0), UNITS * rank
    narrow = {"dtype": np.int8, "scale": 1 / 40, "zero_point": -5} if precision == "int8" else {}
    wide = {"dtype": np.int16, "scale": 2**-11} if narrow else {}
    x, y = tensor(BATCH, FEATURES, **narrow), tensor(BATCH, UNITS, **narrow)
    over_time = weights(random, precision, filters, memory, wide=np.int16 if narrow else np.int8)
    bias = constant(random.normal(0, 0.3, UNITS), *((np.int32, over_time.scales[0] * 2**-11) if narrow else ()))
    inputs = [x, weights(random, precision, filters, FEATURES), over_time, bias]
    inputs.append(tensor(BATCH, filters * memory, **wide, variable=True))
    path.write_bytes(serialize([x], [Operator("SVDF", inputs, [y], {"Rank": rank, "FusedActivationFunction": 1})], [y]))
    return path


class Flow:
    """One subgraph's operators."""

    def __init__(self, *inputs):
        self.inputs, self.operators = list(inputs), []

    def op(self, name, /, *inputs, like=None, **options):
        """Gives an output like `like`, by default like the first input; or with a list, one like each in it."""
        models = like if isinstance(like, list) else [like or inputs[0]]
        outputs = [Stored(**vars(each) | {"name": f"t{next(_numbers)}", "constant": False}) for each in models]
        self.operators.append(Operator(name, list(inputs), outputs, options))
        return outputs if isinstance(like, list) else outputs[0]

    def handle(self, name):
        return self.op("VAR_HANDLE", like=tensor(type="RESOURCE"), SharedName=name, Container="")

    def giving(self, *outputs):
        return self.inputs, self.operators, list(outputs)


def saved(path, main, *called):
    path.write_bytes(serialize(*main, called=called))
    return path


def streaming(path, precision="float32", *, computed_start=False):
    """A keyword spotter's block: it convolves each new frame with the few before it, which a variable holds."""
    random = np.random.default_rng(0)
    kind = {"dtype": np.int8, "scale": 1 / 60, "zero_point": -20} if precision == "int8" else {}
    x, past = tensor(1, 1, 1, 8, **kind), tensor(1, 3, 1, 8, **kind)
    first = Flow()
    start = constant(random.uniform(-1, 1, past.data.shape), **kind)
    first.op("ASSIGN_VARIABLE", first.handle("past"), first.op("NEG", start) if computed_start else start, like=[])

    main = Flow(x)
    main.op("CALL_ONCE", like=[], InitSubgraphIndex=1)
    handle = main.handle("past")
    both = main.op(
        "CONCATENATION", main.op("READ_VARIABLE", handle, like=past), x, like=tensor(1, 4, 1, 8, **kind), Axis=1
    )
    ends = (constant(each, np.int32) for each in ([0, 1, 0, 0], [1, 3, 1, 8]))
    main.op("ASSIGN_VARIABLE", handle, main.op("SLICE", both, *ends, like=past), like=[])
    taps = weights(random, precision, 16, 4, 1, 8)
    bias = constant(np.zeros(16), *((np.int32, taps.scales[0] * x.scales[0]) if kind else ()))
    result = tensor(1, 1, 1, 16, **(kind and kind | {"scale": 0.06}))
    y = main.op("CONV_2D", both, taps, bias, like=result, Padding=1, StrideH=1, StrideW=1)
    return saved(path, main.giving(y), first.giving())


def branching(path, *, counting=False):
    """Takes one of two branches by the sign of the input's sum. With `counting`, one of them adds to a variable."""
    x = tensor(2, 4)
    then, otherwise, first = Flow(tensor(2, 4)), Flow(tensor(2, 4)), Flow()
    first.op("ASSIGN_VARIABLE", first.handle("total"), constant(np.ones((2, 4))), like=[])
    if counting:
        handle = then.handle("total")
        total = then.op("ADD", then.op("READ_VARIABLE", handle, like=x), then.inputs[0], FusedActivationFunction=0)
        then.op("ASSIGN_VARIABLE", handle, total, like=[])
    matrix = weights(np.random.default_rng(0), "float32", 4, 4)
    dense = then.op("FULLY_CONNECTED", then.inputs[0], matrix, None, FusedActivationFunction=1)

    main = Flow(x)
    main.op("CALL_ONCE", like=[], InitSubgraphIndex=3)
    summed = main.op("SUM", x, constant([0, 1], np.int32), like=tensor(), KeepDims=False)
    positive = main.op("GREATER", summed, constant(0), like=tensor(dtype=bool))
    (y,) = main.op("IF", positive, x, like=[x], ThenSubgraphIndex=1, ElseSubgraphIndex=2)
    y = main.op("ADD", y, main.op("READ_VARIABLE", main.handle("total"), like=x), FusedActivationFunction=0)
    other = otherwise.op("LOGISTIC", otherwise.inputs[0])
    return saved(path, main.giving(y), then.giving(dense), otherwise.giving(other), first.giving())


def looping(path, *, limit=STEPS):
    """A recurrent layer as Keras writes one that it cannot fuse. With no `limit`, an input says how long it runs."""

    def carried():
        return [tensor(dtype=np.int32), tensor(dtype=np.int32), tensor(STEPS, 1, 4), tensor(1, 4)]

    condition, body = Flow(*carried()), Flow(*carried())
    going = condition.op("LESS", *condition.inputs[:2], like=tensor(dtype=bool))
    step, end, sequence, state = body.inputs
    matrix = weights(np.random.default_rng(0), "float32", 4, 4)
    mixed = body.op("FULLY_CONNECTED", state, matrix, None, FusedActivationFunction=0)
    frame = body.op("GATHER", sequence, step, like=state, Axis=0)
    state = body.op("TANH", body.op("ADD", mixed, frame, FusedActivationFunction=0))
    step = body.op("ADD", step, constant(1, np.int32), FusedActivationFunction=0)

    x, end_given = tensor(STEPS, 1, 4), tensor(dtype=np.int32) if limit is None else constant(limit, np.int32)
    main = Flow(x, end_given) if limit is None else Flow(x)
    starts = constant(0, np.int32), end_given, x, constant(np.zeros((1, 4)))
    *_, y = main.op("WHILE", *starts, like=carried(), CondSubgraphIndex=1, BodySubgraphIndex=2)
    return saved(path, main.giving(y), condition.giving(going), body.giving(step, end, sequence, state))
