"""The PMU events of Ethos-U55 and U65. An id is a position in the driver's enumeration, not a register's code."""

from dataclasses import replace

from nndump.core.profile import Counter


def _family(prefix: str, names: str) -> list[str]:
    return [f"{prefix}_{name}" for name in names.split()]


_AXI = """
    RD_TRANS_ACCEPTED RD_TRANS_COMPLETED RD_DATA_BEAT_RECEIVED RD_TRAN_REQ_STALLED
    WR_TRANS_ACCEPTED WR_TRANS_COMPLETED_M WR_TRANS_COMPLETED_S WR_DATA_BEAT_WRITTEN WR_TRAN_REQ_STALLED
    WR_DATA_BEAT_STALLED ENABLED_CYCLES RD_STALL_LIMIT WR_STALL_LIMIT
"""
_FIRST = [
    *("NO_EVENT", "CYCLE", "NPU_IDLE", "CC_STALLED_ON_BLOCKDEP", "CC_STALLED_ON_SHRAM_RECONFIG", "NPU_ACTIVE"),
    *_family("MAC", "ACTIVE ACTIVE_8BIT ACTIVE_16BIT DPU_ACTIVE"),
    *_family("MAC_STALLED_BY", "WD_ACC WD ACC IB"),
    *_family("MAC", "ACTIVE_32BIT STALLED_BY_INT_W STALLED_BY_INT_ACC"),
    *_family("AO", "ACTIVE ACTIVE_8BIT ACTIVE_16BIT"),
    *_family("AO_STALLED_BY", "OFMP_OB OFMP OB ACC_IB ACC IB"),
    *_family("WD", "ACTIVE STALLED STALLED_BY_WS STALLED_BY_WD_BUF"),
    *_family("WD_PARSE", "ACTIVE STALLED STALLED_IN STALLED_OUT"),
    *_family("WD_TRANS", "WS WB DW0 DW1"),
    *_family("AXI0", _AXI),
]
_LATENCY_AND_ECC = [*_family("AXI_LATENCY", "ANY 32 64 128 256 512 1024"), "ECC_DMA", "ECC_SB0"]

EVENTS = (*_FIRST, *_LATENCY_AND_ECC, *_family("AXI1", _AXI), "ECC_SB1")
EVENTS_BEFORE_21_11 = (*_FIRST, *_family("AXI1", _AXI), *_LATENCY_AND_ECC, "ECC_SB1")


def npu_name(macs_per_cycle: int | None, product: int | None, architecture: int | None) -> str | None:
    """U55, U65 or U85, from the major numbers in its capabilities. All three come with 256 MACs."""
    macs = macs_per_cycle or 0
    if (architecture or 0) >= 2 or macs > 512:
        return "U85"
    if macs == 512 or product == 6:
        return "U65"
    return "U55" if 0 < macs < 256 or product == 4 else None


def pmu_counter(slot: int, event: int, value: int, names: tuple[str, ...] = EVENTS) -> Counter:
    counter = Counter(f"event {event}", value, slot=slot, event=event)
    return named_counter(counter, names[event]) if event < len(names) else counter


def named_counter(counter: Counter, name: str) -> Counter:
    """The counter under an event's name, in the unit that the name implies."""
    name = name.removeprefix("ETHOSU_PMU_")
    if any(word in name for word in ("STALL", "ACTIVE", "IDLE", "CYCLE")):
        return replace(counter, name=name, unit="cycles")
    unit = "beats" if "BEAT" in name else "transactions" if "TRANS" in name or "LATENCY" in name else "events"
    return replace(counter, name=name, unit=unit)
