"""Wrote the pickle of format 2, with jhooks at 2988960. Do not run it with any other version."""

import pathlib
import pickle

from tests.project.stored import captures

path = pathlib.Path(__file__).parent / "captured_version_2.pickle"
path.write_bytes(pickle.dumps(captures(), protocol=4))
