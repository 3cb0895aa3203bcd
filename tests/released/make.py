"""Wrote the files beside it, with jhooks at 7e809a4. Do not run it with any other version."""

import pathlib
import pickle

import safetensors.flax

import jhooks
from tests.project.stored import MODELS, captures

HERE = pathlib.Path(__file__).parent
(HERE / "captured.pickle").write_bytes(pickle.dumps(captures(), protocol=4))
for library, build in MODELS.items():
    model, saved = build(seed=0)
    safetensors.flax.save_file(jhooks.state_dict(model, **saved), HERE / f"{library}.safetensors")
