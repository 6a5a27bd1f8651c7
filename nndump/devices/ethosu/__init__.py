"""`ethosu`: the Ethos-U of the board that nndump runs on, through its Linux driver."""

from nndump.devices.ethosu.npu import EthosU

__all__ = ["EthosU"]
