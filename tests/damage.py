"""Ways to damage a file: blindly, or by changing one value and leaving the rest well formed."""

import copy
import json
import math
import struct
import tomllib

import yaml

from entrenar.formats.gguf_file import GGML_TYPES, Gguf

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    1000,
    10**6,
    2**31,
    2**32 + 1,
    2**63,
    10**30,
    10**400,
    0.5,
    -0.5,
    1e-300,
    1e300,
    math.nan,
    math.inf,
]
# No path here leads out of the fuzzer's own folder.
TEXTS = [
    "",
    " ",
    ".",
    "missing",
    "a\0b",
    "\ud800",
    "\x1b[2J",
    "[/b]",
    "{{",
    "(",
    "(.*)*x",
    "é" * 5000,
    "1e999",
    "nan",
    "٣",
    "²",
]
OTHERS = [None, True, False, [], {}, [[]], [None], [0], [""], {"": None}, {"a": {}}, [{}]]
NOISE = [
    b"\0",
    b"\xff",
    b"\n",
    b"\r",
    b'"',
    b",",
    b"\t",
    b";",
    b"\\",
    b"-",
    b"9" * 30,
    b"[" * 3000,
    b"\xef\xbb\xbf",
    b"*a ",
    b"&a ",
]


def in_bytes(data, rng):
    at = rng.randrange(min(len(data), rng.choice([16, 400, 8000, 10**9])) + 1)
    span, number = rng.choice([1, 1, 2, 8, 100]), rng.choice([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1])
    return rng.choice([
        data[:at],
        data[:at] + data[at + span :],
        data[:at] + rng.choice(NOISE) + data[at:],
        data[:at] + rng.randbytes(span) + data[at + span :],
        data[:at] + number.to_bytes(8, "little") + data[at + 8 :],
        data[:at] + data[at : at + span] * rng.choice([2, 3000]) + data[at:],
    ])  # fmt: skip


def _another(value, rng):
    """Most often a value of the same type, since that gets further."""
    if rng.random() < 0.35:
        return copy.deepcopy(rng.choice(rng.choice([NUMBERS, TEXTS, OTHERS, OTHERS])))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float) and abs(value) < 1e300:
        return rng.choice(rng.choice([NUMBERS, [value + 1, value - 1, value * 2, value // 2, -value]]))
    if isinstance(value, str):
        return rng.choice([*TEXTS, value[:-1], value * 2, value.upper()])
    if isinstance(value, list):
        return rng.choice([value[::-1], value[:1], value[1:], value * 2, [value], [*value, 1]])
    return copy.deepcopy(rng.choice(OTHERS))


def in_tree(tree, rng):
    if not tree or not isinstance(tree, dict | list) or rng.random() < 0.08:
        return _another(tree, rng)
    tree, keys = copy.copy(tree), list(tree if isinstance(tree, dict) else range(len(tree)))
    key, other = rng.choices(keys, [4 if isinstance(tree[k], dict) else 1 for k in keys], k=2)
    action = rng.random()
    if action < 0.08:
        del tree[key]
    elif action < 0.12:
        tree[key] = tree[other]
    elif action < 0.15 and isinstance(tree, dict):
        tree[rng.choice(TEXTS)] = tree.pop(key)
    else:
        tree[key] = in_tree(tree[key], rng)
    return tree


def in_lines(path, rng):
    rows = in_tree([json.loads(line) for line in path.read_text().splitlines()], rng)
    return "".join(json.dumps(row) + "\n" for row in (rows if isinstance(rows, list) else [rows])).encode()


def in_cells(path, rng):
    rows = [line.split(",") for line in path.read_text().splitlines()]
    column, odd = (
        rng.randrange(len(rows[0])),
        str(rng.choice([*NUMBERS, *TEXTS, "9999-99-99", "0000-01-01", "1,5"])),
    )
    for row in rng.choice([rows[:1], rows[1:], rows[3:4]]):
        row[column] = odd
    return "\n".join(map(",".join, rows)).encode(errors="replace")


def in_safetensors(path, rng):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), bytearray(data[start:])
    claim = header[rng.choice(sorted(header.keys() - {"__metadata__"}))]
    (low, high), shape, action = claim["data_offsets"], claim["shape"], rng.random()
    if action < 0.2:  # lies that add up
        claim["shape"] = rng.choice([shape[::-1], [math.prod(shape)], [1, *shape], [*shape, 1]])
    elif action < 0.3:
        claim |= rng.choice([{"shape": [0, *shape[1:]]}, {"shape": [*shape[:-1], 0]}]) | {
            "data_offsets": [low, low]
        }
    elif action < 0.4:
        claim["dtype"] = {"F32": "I32", "BF16": "I16", "U8": "BOOL"}.get(claim["dtype"], "F64")
    elif action < 0.5:
        body[low:high] = rng.choice([b"\xff", b"\x7f", b"\0"]) * (high - low)
    else:
        header = in_tree(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def _gguf_value(value):
    """Its type's number, and its bytes."""
    if isinstance(value, list):
        items = [_gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0] if items else 0, len(items)) + b"".join(
            data for _, data in items
        )
    if isinstance(value, bool | float):
        return (7, bytes([value])) if isinstance(value, bool) else (12, struct.pack("<d", value))
    if isinstance(value, int):
        return 11, (value % 2**64).to_bytes(8, "little")
    text = str(value).encode(errors="surrogatepass")
    return 8, struct.pack("<Q", len(text)) + text


def in_gguf(path, rng):
    file, claims, body = Gguf(path), [], b""
    for name, tensor in file.tensors.items():
        claims.append([name, list(tensor.shape[::-1]), GGML_TYPES[tensor.format], len(body)])
        body += tensor.data.tobytes() + bytes(-tensor.data.size % 32)
    settings, claim = file.metadata, rng.choice(claims)
    if rng.random() < 0.65:
        settings = changed if isinstance(changed := in_tree(settings, rng), dict) else {}
    else:
        shape, at = claim[1], rng.randrange(4)
        shapes = [
            shape[::-1],
            [*shape, 1],
            [math.prod(shape)],
            [shape[0] // 2, *shape[1:]],
            [*shape[:-1], 1],
            [2**40] * 2,
        ]
        claim[at] = rng.choice([[*TEXTS, claims[0][0]], shapes, range(33), [0, 1, len(body) - 1, 2**63]][at])
    header = b"GGUF" + struct.pack("<IQQ", 3, len(claims), len(settings))
    for key, value in settings.items():
        kind, data = _gguf_value(value)
        header += _gguf_value(key)[1] + struct.pack("<I", kind) + data
    for name, shape, kind, offset in claims:
        header += _gguf_value(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return header + bytes(-len(header) % 32) + body


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return str(value) if isinstance(value, float) else json.dumps("" if value is None else value)


def in_toml(path, rng):
    tree = in_tree(tomllib.loads(path.read_text()), rng)
    pairs = tree.items() if isinstance(tree, dict) else [("a", tree)]
    return "".join(f"{json.dumps(key)} = {_toml(value)}\n" for key, value in pairs).encode()


BY_ENDING = {
    ".json": lambda path, rng: json.dumps(in_tree(json.loads(path.read_text()), rng)).encode(),
    ".yaml": lambda path, rng: yaml.safe_dump(in_tree(yaml.safe_load(path.read_text()), rng)).encode(),
    ".jsonl": in_lines,
    ".csv": in_cells,
    ".safetensors": in_safetensors,
    ".gguf": in_gguf,
    ".toml": in_toml,
}


def damaged(path, rng):
    """The bytes of a file, with one fault."""
    if path.suffix in BY_ENDING and rng.random() < 0.85:
        return BY_ENDING[path.suffix](path, rng)
    return in_bytes(path.read_bytes(), rng)
