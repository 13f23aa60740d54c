"""Small traces in both formats."""

import json

LOG = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 160, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 1024, "output_length": 1, "hash_ids": [0, 3]},
    {"timestamp": 3000, "input_length": 2048, "output_length": 9000, "hash_ids": [0, 1, 4, 5]},
]


def request(ids, out=32, think=0.0, tail=5):
    return {"type": "n", "in": 64 * len(ids) + tail, "out": out, "hash_ids": list(ids), "think_time": think}


def conversation(*requests):
    return {
        "block_size": 64,
        "hash_id_scope": "local",
        "tool_tokens": 200,
        "system_tokens": 60,
        "requests": list(requests),
    }


def growing(turns=4, think=25.0):
    return conversation(*(request(range(1, 41 + 8 * turn), think=think) for turn in range(turns)))


def long_log(count):
    """Ten requests a second, in conversations of two turns."""
    return [
        {
            "timestamp": 100 * number,
            "input_length": 512 * (3 + number % 2),
            "output_length": 80,
            "hash_ids": [0, *(10 * (number // 2) + block for block in range(1, 3 + number % 2))],
        }
        for number in range(count)
    ]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, *records):
    path.write_text(jsonl(records))
    return path
