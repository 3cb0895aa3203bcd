"""Wrote the states of format 1, with jhooks at f2bdb61. Do not run it with any other version."""

import json
import pathlib

from tests.project.stored import STATEFUL

saved = {}
for name, make in STATEFUL.items():
    handle, step = make()
    with handle:
        step()
    saved[name] = {key: float(total) for key, total in handle.state.items()}
pathlib.Path(__file__).with_name("states.json").write_text(json.dumps(saved, indent=2) + "\n")
