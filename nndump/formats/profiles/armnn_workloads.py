"""What the name of an Arm NN workload says of its layer."""

import re

_BACKENDS = {
    "TosaRef": "TosaRef",
    "Ref": "CpuRef",
    "Neon": "CpuAcc",
    "Cl": "GpuAcc",
    "GpuFsa": "GpuFsa",
    "EthosN": "EthosNAcc",
}
# From 23.08 the layer's name comes first, and it may itself hold underscores.
_WORKLOAD = re.compile(rf"(?:.*_)?({'|'.join(_BACKENDS)}|)([A-Z][A-Za-z0-9]*?)(?:Workload)?_Execute\w*", re.DOTALL)
_DATA_TYPE = re.compile(r"(?<=.)(?:B?Float(?:16|32)?|Uint8|Int(?:16|32)|Q?A?[Ss]ymm[US]?\d+|Signed\d+|Boolean)$")
_TYPES = {
    "CopyMemGeneric": "MemCopy",
    "ImportMemGeneric": "MemImport",
    "SyncMemGeneric": "MemSync",
    "DepthwiseConvolution": "DepthwiseConvolution2d",
    "Float": "Floor",  # A misspelling in CpuRef.
    "Merger": "Concat",
    "ResizeBilinear": "Resize",
    "Split": "Splitter",
}


def is_workload(name: str) -> bool:
    return "_Execute" in name or name in ("CopyInput", "CopyOutput")


def type_and_backend(name: str) -> tuple[str, str]:
    """`NeonPooling2dFloat32Workload_Execute` is a Pooling2d on CpuAcc. An unknown backend is empty."""
    if name in ("CopyInput", "CopyOutput"):
        return "MemCopy", ""
    if not (found := _WORKLOAD.fullmatch(name[-200:])):
        return name, ""
    kind = _DATA_TYPE.sub("", found[2])
    return _TYPES.get(kind, kind), _BACKENDS.get(found[1], "")
