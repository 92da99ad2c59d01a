"""Edits that a fuzzer's bytes spell out, so that most of its inputs get past a reader's first check."""

import copy

NUMBERS = (0, 1, -1, 2, 3, 4, 7, 8, 9, 16, 255, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
WORDS = (
    "",
    "x",
    "y",
    "w",
    "N",
    "\x1b[2J\0\n",
    "../x",
    "tensor(int64)",
    "fallback",
    "tensorrt",
    "INT64",
    "BYTES",
    "NaN",
)
OPERATORS = ("Add", "Conv", "Concat", "Constant", "Gemm", "If", "Loop", "MatMul", "Reshape", "Shape", "Split", "TopK")
ODD_JSON = (None, True, [], {}, [[]], 1.5, float("nan"), float("inf"), 10**400, "\ud800")


class Choices:
    """Reads decisions from bytes. When those run out, each is the first."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        return sum(next(self._bytes, 0) << 8 * at for at in range(1 + (count > 256) + (count > 65536))) % max(count, 1)

    def pick(self, options):
        return options[self.below(len(options))]

    def times(self):
        return range(1 + self.below(3))


def edit_bytes(data, choices):
    data = bytearray(data)
    for _ in choices.times():
        at, new = choices.below(len(data)), bytes(choices.below(256) for _ in choices.times())
        data[at : at + choices.pick((len(new),) * 5 + (0, 8, len(data)))] = new
    return bytes(data)


def edit_json(document, choices):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    document = copy.deepcopy(document)
    for _ in choices.times():
        parent, key = choices.pick(everywhere := list(places(document)) or [([0], 0)])
        alike = [node[at] for node, at in everywhere if type(node[at]) is type(parent[key])]
        usual = WORDS if isinstance(parent[key], str) else NUMBERS
        if kind := choices.below(5):
            parent[key] = copy.deepcopy(choices.pick((alike, alike, usual, ODD_JSON)[kind - 1]))
        else:
            del parent[key]
    return document


def edit_message(message, choices):
    """A protobuf message, serialized. Most edits are to a field that is set."""

    def parts(part):
        yield part
        for field, value in part.ListFields():
            for each in () if not field.message_type else value if hasattr(value, "add") else [value]:
                yield from parts(each)

    message = copy.deepcopy(message)
    for _ in choices.times():
        part = choices.pick(list(parts(message)))
        present = [field for field, _ in part.ListFields()]
        field = choices.pick(present if present and choices.below(4) else list(part.DESCRIPTOR.fields))
        value, texts = getattr(part, field.name), OPERATORS if field.name == "op_type" else (*WORDS, "\x7f\x7f")
        new = choices.pick(
            {field.TYPE_STRING: texts, field.TYPE_BYTES: (b"", b"\xff", bytes(8))}.get(field.type, NUMBERS)
        )
        try:
            is_repeated = hasattr(value, "append")
            if not is_repeated and (field.message_type or not choices.below(4)):
                part.ClearField(field.name)
            elif not is_repeated:
                setattr(part, field.name, new)
            elif value and choices.below(2):
                del value[choices.below(len(value))]
            elif field.message_type:
                value.append(copy.deepcopy(value[0])) if value else value.add()
            else:
                value[choices.below(len(value)) :] = [new]
        except ValueError:  # The number does not fit the field.
            continue
    return message.SerializeToString().replace(b"\x7f\x7f", b"\xff\xfe")  # Protobuf writes only text that is UTF-8.
