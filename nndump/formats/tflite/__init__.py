"""TensorFlow Lite and LiteRT models."""

from nndump.formats.tflite.reader import read_tflite, tensor_ports

__all__ = ["read_tflite", "tensor_ports"]
