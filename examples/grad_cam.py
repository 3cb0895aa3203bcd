"""Grad-CAM and guided backpropagation on a Linen ResNet-18: what drives its prediction."""

import argparse
import functools
import pathlib
from collections.abc import Sequence
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import linen as nn
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import jhooks

BatchNorm = functools.partial(nn.BatchNorm, use_running_average=True)


def conv(width: int, size: int, stride: int = 1, **options: Any) -> nn.Conv:
    return nn.Conv(width, (size, size), stride, size // 2, use_bias=False, **options)


class Block(nn.Module):
    width: int
    stride: int

    def setup(self) -> None:
        self.conv1, self.bn1 = conv(self.width, 3, self.stride), BatchNorm()
        self.conv2, self.bn2 = conv(self.width, 3), BatchNorm()
        self.downsample = [conv(self.width, 1, 2), BatchNorm()] if self.stride == 2 else []

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    def setup(self) -> None:
        self.conv1, self.bn1 = conv(64, 7, 2), BatchNorm()
        self.layer1 = [Block(64, 1), Block(64, 1)]
        self.layer2 = [Block(128, 2), Block(128, 1)]
        self.layer3 = [Block(256, 2), Block(256, 1)]
        self.layer4 = [Block(512, 2), Block(512, 1)]
        self.fc = nn.Dense(1000)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def convert_kernel(module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    """From PyTorch's (out, in, ...) to Flax's (..., in, out)."""
    state[prefix + "kernel"] = np.moveaxis(state.pop(prefix + "weight"), (0, 1), (-1, -2))


def convert_norm(module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    state.pop(prefix + "num_batches_tracked", None)
    for old, new in {"weight": "scale", "running_mean": "mean", "running_var": "var"}.items():
        state[prefix + new] = state.pop(prefix + old)


def read_weights(source: str) -> dict[str, np.ndarray]:
    """Reads from a folder, or from a Hugging Face model of that name."""
    path = pathlib.Path(source, "model.safetensors")
    is_folder = path.parent.is_dir()
    return safetensors.numpy.load_file(
        path if is_folder else huggingface_hub.hf_hub_download(source, path.name)
    )


def load(model: ResNet18, weights: dict[str, np.ndarray]) -> Any:
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    with (
        jhooks.register_load_state_dict_pre_hook(model, convert_kernel, at=[nn.Conv, nn.Dense]),
        jhooks.register_load_state_dict_pre_hook(model, convert_norm, at=nn.BatchNorm),
    ):
        return jhooks.load_state_dict(model, weights, variables=shapes).variables


def read_photo(path: str | None, size: int) -> np.ndarray:
    path = path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(ImageOps.fit(upright, (size, size)), np.float32) / 255


def normalise(photo: np.ndarray) -> np.ndarray:
    return np.float32((photo[None] - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))


@functools.partial(jax.jit, static_argnums=0)
def grad_cam(model: ResNet18, variables: Any, x: jax.Array, label: int) -> jax.Array:
    """The last block's channels, each weighted by the mean gradient of the label's logit."""
    score = jax.grad(lambda x: model.apply(variables, x)[0, label])
    _, got = jhooks.capture(score, model, at="layer4_1", values=["output", "grad_output"])(x)
    weights = got["grad_output"]["layer4_1"][0].mean((0, 1))
    return nn.relu(got["output"]["layer4_1"][0] @ weights)


def guided_backpropagation(model: ResNet18, variables: Any, x: jax.Array, label: int) -> jax.Array:
    """The image's gradient for the label's logit, if each relu passes on only positive ones."""

    def only_positive(module: nn.Module, grad_input: tuple, grad_output: tuple) -> tuple:
        return (grad_input[0].clip(0),)

    gradient = jax.jit(jax.grad(lambda x, variables: model.apply(variables, x)[0, label]))
    with jhooks.register_full_backward_hook(model, only_positive, at="**:relu"):
        return gradient(x, variables)[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="by default, Matplotlib's of Grace Hopper")
    parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a model name or folder")
    parser.add_argument(
        "--labels", type=int, nargs="+", help="ImageNet classes; by default the top two"
    )
    parser.add_argument("--size", type=int, default=288)
    parser.add_argument("--out", default="grad_cam.png")
    options = parser.parse_args(argv)

    model, photo = ResNet18(), read_photo(options.photo, options.size)
    variables, x = load(model, read_weights(options.weights)), normalise(photo)
    probabilities = np.asarray(jax.nn.softmax(jax.jit(model.apply)(variables, x)[0]))
    labels = options.labels or np.argsort(-probabilities)[:2].tolist()

    figure = Figure(figsize=(2.8 * (2 + len(labels)), 3.1), layout="constrained")
    *panels, last = figure.subplots(1, 2 + len(labels))
    guided = guided_backpropagation(model, variables, x, labels[0])
    last.imshow(np.clip(0.5 + 0.15 * guided / (guided.std() or 1), 0, 1))
    last.set_title(f"Guided backpropagation, {labels[0]}")
    last.set_axis_off()
    for axes, label in zip(panels, [None, *labels], strict=True):
        axes.imshow(photo)
        axes.set_axis_off()
        if label is not None:
            heat = jax.image.resize(grad_cam(model, variables, x, label), photo.shape[:2], "cubic")
            axes.imshow(heat, cmap="inferno", alpha=0.6)
            axes.set_title(f"ImageNet class {label} ({probabilities[label]:.0%})")
            print(axes.get_title())
    figure.savefig(options.out, dpi=100)
    print(f"Drawn in {options.out}")


if __name__ == "__main__":
    main()
