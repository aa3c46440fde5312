EDGES = [0, 1, 2, 7, 8, 16, 63, 64, 127, 128, 255, 256, 65535, 65536, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
ODD_JSON = [None, True, "", "<u8", "|O", "L", "RGBA", [], {}, [0, 0], [[]], 0.5, -1, 2**70]


def mutate_bytes(data, rng, start=0, stop=None, resize=False):
    """A few changes to a bytearray, between `start` and `stop`."""
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        end = min(len(data) if stop is None else stop, len(data))
        if end <= start:
            return
        at, kind = rng.randrange(start, end), rng.randrange(8 if resize else 6)
        size = min(rng.choice([1, 2, 4, 8]), end - at)
        if kind == 0:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 1:
            data[at] = (data[at] + rng.choice([-1, 1, 16, -16])) % 256
        elif kind == 2:
            data[at : at + size] = rng.randbytes(size)
        elif kind == 3:
            data[at : at + size] = (rng.choice(EDGES) % 256**size).to_bytes(size, rng.choice(["little", "big"]))
        elif kind == 4:
            size = min(rng.randrange(1, 200), end - at)
            data[at : at + size] = (rng.choice([b"\0", b"\xff", b"\xff\0", b"\xff\xd0", b"\x7f"]) * size)[:size]
        elif kind == 5:
            source = rng.randrange(len(data) - size + 1)
            data[at : at + size] = data[source : source + size]
        elif kind == 6:
            del data[at : at + rng.choice([1, 2, 50, len(data)])]
        else:
            data[at:at] = rng.choice([b"\xff", b"\0", rng.randbytes(size)])


def mutate_json(document, rng):
    """Replace or remove one value anywhere in a document."""
    places, waiting = [], [document]
    while waiting:
        node = waiting.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                waiting.append(node[key])
    node, key = rng.choice(places)
    if rng.random() < 0.1:
        del node[key]
    elif type(node[key]) is int and rng.random() < 0.9:
        node[key] = rng.choice([*EDGES, node[key] - 1, node[key] + 1, -node[key]])
    else:
        other, other_key = rng.choice(places)
        node[key] = other[other_key] if isinstance(other[other_key], str) else rng.choice(ODD_JSON)
