"""How a node's value is transposed from a layer's, while the walk is between a permute's old and new places.

Axes of size 1 are left out, since the optimizer turns a permute that moves only those into a reshape.
"""

from nndump.core import Layer
from nndump.formats.armnn.descriptors import inverse

Order = tuple[int, ...]
"""As `np.transpose` takes it; empty when nothing moves."""


def order_of(layer: Layer) -> Order:
    shape, axes = layer.outputs[0].shape if layer.outputs else None, layer.params.get("axes", ())
    if layer.type not in ("Permute", "Transpose") or shape is None:
        return ()
    return _tidy(inverse(inverse([axis for axis, size in zip(axes, shape, strict=False) if size != 1])))


def before_layer(order: Order, layer: Layer) -> Order:
    """The order between the same node and the layer's input."""
    return _then(order_of(layer), order)


def before_node(order: Order, node: Layer) -> Order:
    """The order between the node's input and the same layer."""
    return _then(order, inverse(order_of(node)))


def _then(first: Order, second: Order) -> Order:
    return _tidy(tuple(first[axis] for axis in second)) if len(first) == len(second) else first or second


def _tidy(order: Order) -> Order:
    return () if order == tuple(range(len(order))) else order
