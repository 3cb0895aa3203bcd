"""Each example runs at a small size. Some also run on real weights, beside PyTorch."""

import collections
import importlib
import json
import os
import pathlib
import runpy
import shutil
import struct
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jhooks
from tests.nets import ROOT, close, run_python


@pytest.fixture
def example(optional):
    def load(name):
        for package in ("huggingface_hub", "matplotlib", "sklearn", "tokenizers"):
            optional(package)
        return importlib.import_module(name)

    return load


def check_quickstart(output):
    rows = [(float(line.split()[-4]), float(line.split()[-1])) for line in output.splitlines()]
    before, forward, clipped, removed, trained = rows
    assert forward[0] > 2 * before[0]
    assert clipped[0] == forward[0]
    assert clipped[1] < forward[1] / 10
    assert removed == before
    assert trained[0] < before[0] / 10


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    check_quickstart(capsys.readouterr().out)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_outside_the_checkout(source, optional, tmp_path):
    optional("hatchling")
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", tmp_path / "site", package], check=True)
    assert (tmp_path / "site/jhooks/py.typed").exists()
    script = pathlib.Path(shutil.copy(ROOT / "examples/quickstart.py", tmp_path))
    script.write_text(script.read_text() + f"assert {str(tmp_path)!r} in jhooks.__file__\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "JAX_PLATFORMS": "cpu"}
    check_quickstart(
        subprocess.check_output([sys.executable, script], cwd=tmp_path, env=env, text=True)
    )


def test_tutorial(capsys):
    runpy.run_path(str(ROOT / "examples/tutorial.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(": ")[2] for line in lines if not line.startswith(" ")] == [
        "12 8 4 6 1",
        "30 20 10 112 2",
        "24 16 8 112 2",
        "3 2 1 1 1",
        "3 2 1 1 1",
        "6",
        "116",
        "6",
        "grad_input 3.0 2.0 grad_output 1.0",
        "grad_input 12.0 8.0 6.0 grad_output 1.0",
        "e=1 d=6 c=4 a=12 b=8",
    ]


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
@pytest.mark.needs("watch")
def test_watch_training(example, tmp_path, capsys):
    protos = example("tensorboardX.proto.event_pb2")
    options = ["--steps", "5", "--out", str(tmp_path / "out.png"), "--logdir", str(tmp_path / "tb")]
    example("watch_training").main(options)
    assert capsys.readouterr().out.splitlines()[-1] == (
        "After planting a NaN: detect_anomaly: 'blocks.3.fc' produced NaN or Inf in the forward "
        "pass."
    )
    assert is_picture(tmp_path / "out.png")

    (path,) = (tmp_path / "tb").iterdir()
    data, written = path.read_bytes(), {}
    while data:  # Each record is a length, a checksum, an event and another checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = protos.Event.FromString(data[12:end]), data[end + 4 :]
        written |= {(value.tag, event.step): value for value in event.summary.value}
    assert len(written) == 2 * 2 * 8 * 6  # Steps, kinds, blocks and statistics.
    assert written["grad_output/blocks.0/std", 4].simple_value > 0
    assert sum(written["output/blocks.7/histogram", 4].histo.bucket) == 128 * 64


def rows_of_wandb_run(path, protos):
    """The file has blocks of 32 KB. Each chunk in one has a checksum, a length and a kind."""
    data, position, record, rows = path.read_bytes(), 7, b"", []
    while position < len(data):
        if -position % 32768 < 7:
            position += -position % 32768
        length, kind = struct.unpack_from("<HB", data, position + 4)
        position += 7 + length
        record += data[position - length : position]
        if kind in (1, 4):  # It is a whole record, or its last chunk.
            items = protos.Record.FromString(record).history.item
            rows.append({x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items})
            record = b""
    return list(filter(None, rows))


@pytest.mark.full
@pytest.mark.needs("watch")
def test_neither_the_watch_nor_the_trainer_loses_a_record_in_wandb(optional, tmp_path, monkeypatch):
    optional("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    script = "import runpy; runpy.run_path('examples/watch_wandb.py', run_name='__main__')"
    run_python(script, "--steps", "41", "--dir", str(tmp_path))

    protos = optional("wandb.proto.wandb_internal_pb2")
    runs = [rows_of_wandb_run(x, protos) for x in tmp_path.glob("wandb/offline-*/*.wandb")]
    layers, training = sorted(runs, key=len)
    assert [row["_step"] for row in training if "loss" in row] == list(range(41))
    assert [row["step"] for row in layers] == list(range(0, 41, 5))
    for row in layers:
        assert row["grad_output/layers.0/std"] > 0
        assert sum(row["output/layers.2/histogram.values"]) == 32 * 16


@pytest.mark.full
@pytest.mark.needs("sweep")
def test_gpt2_from_a_folder_with_a_tiny_model(example, tmp_path, capsys):
    gpt2, tokenizers, rng = example("gpt2"), example("tokenizers"), np.random.default_rng(0)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator([gpt2.CLEAN, gpt2.CORRUPT, gpt2.ABOUT_THE_SEA], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    config = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": size}
    (tmp_path / "config.json").write_text(json.dumps(config))
    block = {"ln_1": (8,), "ln_2": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    block |= {"mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    layers = {f"h.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    shapes = {"wte.weight": (size, 8), "wpe.weight": (32, 8)}
    for name, shape in (layers | {"ln_f": (8,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    gpt2.main(["--weights", str(tmp_path), "--tokens", "3", "--out", str(tmp_path / "out.png")])
    assert "Patching: 34 runs" in capsys.readouterr().out
    assert all(is_picture(tmp_path / f"{name}.png") for name in ("out", "heads", "attention"))


@pytest.mark.full
@pytest.mark.needs("sweep")
def test_gpt2_matches_pytorch_with_its_own_hooks(example, torch, optional, capsys):
    gpt2, name = example("gpt2"), "distilbert/distilgpt2"
    model, tokenizer = gpt2.load(name)
    reference = (
        optional("transformers")
        .GPT2LMHeadModel.from_pretrained(name, attn_implementation="eager")
        .requires_grad_(False)
    )
    clean, corrupt = (gpt2.encode(tokenizer, text) for text in (gpt2.CLEAN, gpt2.CORRUPT))
    answers, count = [tokenizer.encode(answer).ids[0] for answer in gpt2.ANSWERS], len(clean)
    kept, want = [], []
    blocks = reference.transformer.h
    handles = [b.register_forward_hook(lambda m, args, out: kept.append(out[0][0])) for b in blocks]
    logits = reference(torch.tensor([clean.tolist()])).logits[0]
    for handle in handles:
        handle.remove()
    np.testing.assert_allclose(model(clean), logits, atol=2e-3)

    for block, restored in zip(blocks, kept, strict=True):

        def patch(module, args, out, restored=restored):
            out[0][range(count), range(count)] = restored

        with block.register_forward_hook(patch):
            last = reference(torch.tensor([corrupt.tolist()] * count), logits_to_keep=1).logits[
                :, 0
            ]
        want.append(last[:, answers[0]] - last[:, answers[1]])
    np.testing.assert_allclose(
        gpt2.patching(model, clean, corrupt, answers), np.stack(want), atol=2e-3
    )

    leads = gpt2.head_patching(model, clean, corrupt, answers)
    layer, head = np.unravel_index(leads.argmax(), leads.shape)
    want = reference(torch.tensor([clean.tolist()]), output_attentions=True).attentions
    np.testing.assert_allclose(gpt2.attention(model, clean), np.concatenate(want), atol=1e-3)

    def cut(module, args, weights):
        weights[0, head, -1, 3] = 0
        return weights / weights.sum(-1, keepdim=True)

    with blocks[layer].attn.attn_dropout.register_forward_hook(cut):
        last = reference(torch.tensor([clean.tolist()])).logits[0, -1]
    before, after = gpt2.knock_out(model, clean, answers, layer, head, 3)
    np.testing.assert_allclose(after, last[answers[0]] - last[answers[1]], atol=2e-3)
    assert after < before - 0.2

    gpt2.steering(model, tokenizer, 15)
    plain, steered = (
        line.split(":")[1].strip() for line in capsys.readouterr().out.splitlines()[1:]
    )
    assert plain != steered


@pytest.mark.full
def test_lora_trains_gpt2_and_leaves_its_weights(example, capsys):
    example("lora").main(["--steps", "5"])
    *steps, last = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in steps]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.5
    assert last.endswith("the same: True")


@pytest.mark.full
def test_the_profile_of_gpt2_finds_and_shrinks_its_memory(example, tmp_path, capsys):
    picture = tmp_path / "profile.png"
    example("gpt2_profile").main(["--tokens", "32", "--out", str(picture)])
    *_, found, before, after, change = capsys.readouterr().out.splitlines()
    assert found == "Most is held by h.mlp and h.attn."
    saved_before, saved_after = (int(line.split(": ")[1].split()[0]) for line in (before, after))
    # Six MLPs keep at least four arrays of 32 x 3072 floats each, and then one of half the size.
    assert saved_before - saved_after >= 6 * 32 * 3072 * (4 * 4 - 2) / 1e6
    assert 0 < float(change.split()[-1].rstrip("%.")) < 2
    assert picture.stat().st_size > 10_000


@pytest.mark.full
def test_grad_cam_from_a_folder_with_random_weights(example, tmp_path, capsys):
    grad_cam, rng = example("grad_cam"), np.random.default_rng(0)
    model = grad_cam.ResNet18()
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    weights = {}
    for key, x in jhooks.state_dict(model, variables=shapes).items():
        path, _, name = key.rpartition(".")
        shape = (*x.shape[:-3:-1], *x.shape[:-2])
        weights[f"{path}.{names.get(name, name)}"] = rng.random(shape, np.float32) / 100
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    out = tmp_path / "out.png"
    grad_cam.main(["--weights", str(tmp_path), "--size", "64", "--labels", "7", "--out", str(out)])
    assert "ImageNet class 7" in capsys.readouterr().out
    assert is_picture(out)


def torch_resnet18(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, a, b):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(a, b, 3, b // a, 1, bias=False), nn.BatchNorm2d(b)
            self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
            shortcut = [nn.Conv2d(a, b, 1, 2, bias=False), nn.BatchNorm2d(b)] if a != b else []
            self.downsample, self.relu1, self.relu2 = nn.Sequential(*shortcut), nn.ReLU(), nn.ReLU()

        def forward(self, x):
            y = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(x)))))
            return self.relu2(y + self.downsample(x))

    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for i, (a, b) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{i}"] = nn.Sequential(Block(a, b), Block(b, b))
    layers |= {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    return nn.Sequential(collections.OrderedDict(layers)).eval()


@pytest.mark.full
def test_grad_cam_matches_pytorch_with_its_own_hooks(example, torch):
    grad_cam, reference, seen = example("grad_cam"), torch_resnet18(torch), {}
    weights, model = grad_cam.read_weights("timm/resnet18.a1_in1k"), grad_cam.ResNet18()
    x = grad_cam.normalise(grad_cam.read_photo(None, 224))
    reference.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    reference.layer4[1].register_forward_hook(lambda m, args, out: seen.update(out=out[0]))
    reference.layer4[1].register_full_backward_hook(lambda m, gi, go: seen.update(grad=go[0][0]))
    logits = reference(torch.tensor(x).permute(0, 3, 1, 2))[0]
    logits.max().backward()
    want = (seen["out"] * seen["grad"].mean((1, 2), keepdim=True)).sum(0).relu().detach()
    assert want.max() > 0.1
    got = grad_cam.grad_cam(model, grad_cam.load(model, weights), x, int(logits.argmax()))
    close(got, want, 1e-4)


@pytest.mark.full
def test_guided_backpropagation_matches_pytorchs_hooks_on_relu(example, torch):
    grad_cam, reference = example("grad_cam"), torch_resnet18(torch)
    weights, model = grad_cam.read_weights("timm/resnet18.a1_in1k"), grad_cam.ResNet18()
    x = grad_cam.normalise(grad_cam.read_photo(None, 96))
    reference.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    for module in reference.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_full_backward_hook(lambda m, gi, go: (gi[0].clamp(min=0),))
    image = torch.tensor(x, requires_grad=True)
    reference(image.permute(0, 3, 1, 2))[0, 834].backward()
    got, want = (
        grad_cam.guided_backpropagation(model, grad_cam.load(model, weights), x, 834),
        image.grad[0],
    )
    close(got / float(want.abs().max()), want / want.abs().max(), 1e-3)
