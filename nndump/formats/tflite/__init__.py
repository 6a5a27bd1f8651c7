"""TensorFlow Lite and LiteRT models."""

from nndump.formats.tflite.reader import read_tflite, read_with_ports, tensor_ports

__all__ = ["read_tflite", "read_with_ports", "tensor_ports"]
