"""The versions of torch that the front end is tested on. This module must not import torch."""

_OLDEST, _NEWEST = (2, 10), (2, 14)
SUPPORTED = "{}.{} to {}.{}".format(*_OLDEST, *_NEWEST)


def is_supported(version: str) -> bool:
    major, minor = version.split(".")[:2]
    return _OLDEST <= (int(major), int(minor)) <= _NEWEST
