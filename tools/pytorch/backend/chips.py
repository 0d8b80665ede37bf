"""How torch_npu numbers the chips."""

from ....device.chip import Chip

ASCEND_950 = 260
_SOC_VERSIONS = {
    "910B1": 220,
    "910B2": 221,
    "910B3": 223,
    "910B4": 224,
    "910_9391": 250,
    "950": ASCEND_950,
}


def soc_version(chip: Chip) -> int:
    """A profile whose name is not known counts as a 910B2."""
    known = (version for name, version in _SOC_VERSIONS.items() if name in chip.name)
    return next(known, _SOC_VERSIONS["910B2"])
