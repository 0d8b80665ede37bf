"""The protobuf schema of a dump file's header, with only the fields that we read or write."""

import functools
from typing import Any

from ....device.errors import DumpError

# Each field has its number and its type. A type that ends in "[]" marks a repeated field.
_TENSOR = {"data_type": (1, "int32"), "format": (2, "int32"), "shape": (3, "Shape")}
_MESSAGES = {
    "Shape": {"dim": (1, "uint64[]")},
    "Input": {**_TENSOR, "size": (5, "uint64"), "original_shape": (6, "Shape")},
    "Output": {**_TENSOR, "size": (6, "uint64"), "original_shape": (7, "Shape")},
    "Bytes": {"type": (1, "int32"), "size": (3, "uint64")},
    "Attribute": {"name": (1, "string"), "value": (2, "string")},
    "Header": {
        "version": (1, "string"),
        "dump_time": (2, "uint64"),
        "output": (3, "Output[]"),
        "input": (4, "Input[]"),
        "buffer": (5, "Bytes[]"),
        "op_name": (6, "string"),
        "attr": (7, "Attribute[]"),
        "space": (8, "Bytes[]"),
        "dfx_message": (9, "string"),
    },
}


@functools.cache
def header_type() -> Any:
    """Build the protobuf class of the header. Raises DumpError if protobuf is not installed."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError:
        raise DumpError("dump files need protobuf: pip install protobuf") from None
    file = descriptor_pb2.FileDescriptorProto(name="npuloop_dump", package="dump", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
            kind = kind.removesuffix("[]")
            if kind in _MESSAGES:
                typed = {"type": "TYPE_MESSAGE", "type_name": f".dump.{kind}"}
            else:
                typed = {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("dump.Header"))
