"""Adds the records that are missing: python tests/lock/record.py

Run this only on a released commit, and only to add records for new names and cases. It never changes a record that
exists, because the records are what users of earlier releases rely on.
"""

import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from lock_records import RECORDS, recorded

TOPICS = ["api", "commands", "orders", "states", "draws"]


def with_additions(old, new):
    """`old`, with the keys that only `new` has, at any depth."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old
    return {name: with_additions(old[name], new.get(name)) if name in old else new[name] for name in old | new}


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))  # The tests import `support` from there.
    for topic in TOPICS:
        with tempfile.TemporaryDirectory() as folder:
            records = with_additions(recorded(topic), import_module(f"test_lock_{topic}").observe(Path(folder)))
        (RECORDS / f"{topic}.json").write_text(json.dumps(records, indent=1) + "\n")
