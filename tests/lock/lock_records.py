"""What the lock tests share: their records, and the frozen file of generated data that they read.

The tests in this folder compare the library with what a released version did. They use only the public API, so the
same files pass on every later version. A failure means that a user's program, or a run that they resume, would behave
differently after an upgrade: correct the library and leave the record alone. `record.py` adds records.
"""

import json
from functools import cache
from pathlib import Path

RECORDS = Path(__file__).with_name("records")
#: It has 50 samples. Sample `i` has the `label` `int(sqrt(i)) // 2`, and `3 + 7 * i % 23` `tokens` that count up from
#: `1000 * i`. Saved states hold this file's digest, so it must never be written again.
SEQUENCES = Path(__file__).parents[1] / "frozen" / "sequences.stoker"


@cache
def recorded(topic):
    """The records of one topic, by name. There are none before a topic is first recorded."""
    path = RECORDS / f"{topic}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def as_text(numbers):
    """Whole numbers with spaces between them, which keeps a record short and readable."""
    return " ".join(str(int(number)) for number in numbers)
