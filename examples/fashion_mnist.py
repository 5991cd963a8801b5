"""Trains a Keras network on Fashion-MNIST with and without micro-batches, and compares the runs.

    python examples/fashion_mnist.py
    python examples/fashion_mnist.py --data /usr/share/datasets/fashion-mnist --float64
    python examples/fashion_mnist.py --batch-size 256 --micro-batch 32

The folder has the data set's four .gz files, as Debian's dataset-fashion-mnist installs them.
Without one, Keras downloads them. KERAS_BACKEND=jax runs it on JAX, where --float64 also needs
JAX_ENABLE_X64=1.
"""

import argparse
import gzip
import math
import os
import time
import zlib
from pathlib import Path

import numpy as np

import wholebatch as wb

os.environ.setdefault("KERAS_BACKEND", "torch")
import keras

Examples = tuple[np.ndarray, np.ndarray]


def read_idx(path: Path, item: tuple[int, ...]) -> np.ndarray:
    """An array of bytes in the IDX format, whose rows have the shape `item`."""
    try:
        data = gzip.decompress(path.read_bytes())
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    rank = 1 + len(item)
    shape = tuple(int.from_bytes(data[4 * i : 4 * i + 4]) for i in range(1, rank + 1))
    body = data[4 + 4 * rank :]
    if data[:4] != bytes([0, 0, 8, rank]) or shape[1:] != item or len(body) != math.prod(shape):
        raise ValueError(f"{path} is not a file of Fashion-MNIST")
    return np.frombuffer(body, np.uint8).reshape(shape)


def read_part(folder: Path, part: str) -> Examples:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", (28, 28))
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", ())
    if not 0 < len(images) == len(labels) or labels.max() > 9:
        raise ValueError(f"the {part} files in {folder} need a label from 0 to 9 for each image")
    return images, labels


def scaled(examples: Examples) -> Examples:
    images, labels = examples
    return images.reshape(-1, 784).astype(keras.config.floatx()) / 255, labels.astype("int32")


def network() -> keras.Model:
    keras.utils.set_random_seed(0)  # For the weights and the order of the batches.
    hidden, head = keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((784,)), hidden, head])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with the four .gz files")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument(
        "--micro-batch", type=int, nargs="+", default=[32, 8, 1], help="a run for each"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--float64", action="store_true", help="in which rounding hardly shows")
    args = parser.parse_args(argv)
    if min(args.batch_size, args.epochs, *args.micro_batch) < 1:
        parser.error("--batch-size, --micro-batch and --epochs must be 1 or more")

    if args.float64:
        if hasattr(keras.config, "set_x64_mode"):  # Keras would round each result to float32.
            keras.config.set_x64_mode("explicit_x64")
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
    if args.data is None:
        parts = keras.datasets.fashion_mnist.load_data()
    else:
        try:
            parts = read_part(args.data, "train"), read_part(args.data, "t10k")
        except (OSError, ValueError) as error:
            parser.error(str(error))
    train, test = map(scaled, parts)

    print("micro-batch  test accuracy  seconds  largest difference in a weight")
    plain: list[np.ndarray] = []
    for micro_batch in [None, *args.micro_batch]:
        model = network()
        if micro_batch is not None:
            model = wb.keras.wrap(model, micro_batch=micro_batch)
        start = time.perf_counter()
        model.fit(*train, batch_size=args.batch_size, epochs=args.epochs, verbose=0)
        seconds = time.perf_counter() - start
        _, accuracy = model.evaluate(*test, batch_size=1000, verbose=0)

        weights = model.get_weights()
        plain = plain or weights
        difference = max(np.abs(a - b).max() for a, b in zip(weights, plain, strict=True))
        name = micro_batch or "unwrapped"
        print(f"{name:>11}  {accuracy:13.4f}  {seconds:7.1f}  {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
