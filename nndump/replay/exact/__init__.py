"""How each backend computes 8- and 16-bit layers, bit for bit. One module a backend, with a rule for each operator."""

from nndump.replay.exact.backends import ARM_NN, BACKENDS, LITERT, RULES, Exact, backend_named, builds

__all__ = ["ARM_NN", "BACKENDS", "LITERT", "RULES", "Exact", "backend_named", "builds"]
