"""Watches MaxText's own training entry point on a CPU. `bash .ci/maxtext` installs and runs this.

MaxText is slow to install, so this is no part of the test suite.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

LAYERS, STEPS, BROKEN_LAYER = 4, 5, 2
KINDS = ("output", "grad_output", "param", "param_grad")


def train(mode, folder):
    """One run, in a process of its own. It writes MaxText's metrics, and the watch's records."""
    import jax.numpy as jnp
    import maxtext
    from maxtext.common.metric_logger import MetricLogger
    from maxtext.models.llama2 import LlamaDecoderLayer
    from maxtext.trainers.pre_train import train

    import jhooks

    config = next(pathlib.Path(maxtext.__file__).parent.rglob("decoupled_base_test.yml"))
    options = {
        "base_output_directory": folder,
        "tensorboard_dir": folder,
        "metrics_file": f"{folder}/metrics.json",
        "dataset_type": "synthetic",
        "skip_jax_distributed_system": True,
        "steps": STEPS,
        "learning_rate_schedule_steps": STEPS,
        "learning_rate": 0.01,
        "scan_layers": True,
        "remat_policy": "full",
        "base_num_decoder_layers": LAYERS,
        "base_emb_dim": 64,
        "base_mlp_dim": 128,
        "base_num_query_heads": 2,
        "base_num_kv_heads": 2,
        "head_dim": 32,
        "vocab_size": 256,
        "max_target_length": 32,
        "per_device_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "eval_interval": 2,
        "eval_steps": 2,
    }

    def log(values, step):
        with open(f"{folder}/records.json", "a") as file:
            print(json.dumps([step, values]), file=file)

    def write_metrics(logger, metrics, step):
        """MaxText's own method empties the file at each evaluation."""
        scalars = {name: float(np.sum(x)) for name, x in metrics["scalar"].items()}
        with open(logger.config.metrics_file, "a") as file:
            print(json.dumps({"step": int(step), **scalars}), file=file)

    MetricLogger.write_metrics_locally = write_metrics

    def plant(module, args, out):
        return jnp.where(jhooks.scan_index() == BROKEN_LAYER, jnp.nan, out)

    argv = ["train", str(config), *(f"{name}={value}" for name, value in options.items())]
    if mode == "plain":
        train.main(argv)
        return
    if mode == "nan":
        jhooks.register_forward_hook(LlamaDecoderLayer, plant, at="mlp.wo")
        jhooks.detect_anomaly(LlamaDecoderLayer)
    with jhooks.watch(LlamaDecoderLayer, values=KINDS, every=2, log=log) as run:
        train.main(argv)
    assert run.step == STEPS


def run(mode):
    """The exit code, the output, MaxText's metrics for each step, and the watch's records."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([sys.executable, "-u", __file__, mode, folder], text=True, **pipes)

        def rows(name):
            path = pathlib.Path(folder, name)
            return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

        return done.returncode, done.stdout, rows("metrics.json"), dict(rows("records.json"))


def check():
    code, output, plain, _ = run("plain")
    assert code == 0, output
    code, output, metrics, records = run("watched")
    assert code == 0 and "HookWarning" not in output, output
    assert any(name.startswith("eval/") for row in metrics for name in row)
    metrics = [row for row in metrics if "learning/loss" in row]
    losses = [row["learning/loss"] for row in metrics]
    want = [row["learning/loss"] for row in plain if "learning/loss" in row]
    print(f"Losses without a watch: {want}\nLosses with one:        {losses}")
    assert len(losses) == STEPS and losses == want

    assert list(records) == [row["step"] for row in metrics][::2] == [0, 2, 4]
    # A key has the index of a layer, and none for a microbatch.
    odd = [key for values in records.values() for key in values if key.count("[") > 1]
    assert not odd, odd
    for layer in range(LAYERS):
        keys = [f"{kind}/decoder.layers[{layer}]/0.std" for kind in KINDS[:2]]
        keys += [f"{kind}/decoder.layers.mlp.wo.kernel[{layer}]/std" for kind in KINDS[2:]]
        print(", ".join(f"{key} = {records[4][key]:.3g}" for key in keys))
        assert all(0 < values[key] < np.inf for values in records.values() for key in keys)

    code, output, _, records = run("nan")
    before_exit, _, after = output.partition("Aborting training due to NaN loss")
    finding = f"'decoder.layers.mlp.wo' (scan iteration {BROKEN_LAYER}) produced NaN"
    assert code != 0 and finding in before_exit, output
    print(next(line for line in before_exit.splitlines() if finding in line))
    print("Then MaxText", "aborted." if after else "was stopped by the error.")
    counts = [records[0][f"output/decoder.layers.mlp[{i}]/nonfinite"] for i in range(LAYERS)]
    assert [count > 0 for count in counts] == [i >= BROKEN_LAYER for i in range(LAYERS)]


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else check()
