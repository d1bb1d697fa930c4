"""Reading what wandb has written offline."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32_768, 7


def records(folder, kind):
    for path in sorted(folder.rglob("offline-run-*/*.wandb")):
        data, place, pending = path.read_bytes(), HEADER, b""
        while place + HEADER <= len(data):
            if BLOCK - place % BLOCK < HEADER:
                place += BLOCK - place % BLOCK
                continue
            _, length, part = struct.unpack_from("<IHB", data, place)
            pending, place = pending + data[place + HEADER : place + HEADER + length], place + HEADER + length
            if part in (1, 4):
                record, pending = Record.FromString(pending), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def history(folder):
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
        for row in records(folder, "history")
    ]
