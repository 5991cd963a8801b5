"""The tasks of the Long Range Arena example: their generators, and the files that they read."""

import codecs
import gzip
import importlib
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def tasks(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("lra_tasks")


def samples(split):
    return [split.sample(index) for index in range(split.size)]


def splits(task):
    return task.training, task.validation, task.test


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def evaluate(words):
    """An expression's value and depth, and the numbers of arguments in it."""
    stack, depth, counts = [[]], 0, set()
    for word in words:
        if word == "]":
            name, *values = stack.pop()
            counts.add(len(values))
            results = {"[MIN": min(values), "[MAX": max(values), "[SM": sum(values) % 10}
            stack[-1].append(int(np.median(values)) if name == "[MED" else results[name])
        elif word.isdigit():
            stack[-1].append(int(word))
            depth = max(depth, len(stack))
        else:
            stack.append([word])
    [[value]] = stack
    return value, depth, counts


def test_listops_has_the_published_shape_and_true_labels(tasks):
    tokens, labels = next(tasks.listops(2000).batches(20, seed=0))
    rows = [[tasks.WORDS[token - 1] for token in row if token != tasks.PADDING] for row in tokens]
    values, depths, counts = zip(*map(evaluate, rows), strict=True)
    assert list(values) == labels.tolist()
    assert all(500 <= len(words) <= 2000 for words in rows)
    assert max(depths) == 10
    assert set().union(*counts) == set(range(2, 11))
    assert set().union(*rows) == {*"0123456789]", "[MIN", "[MAX", "[MED", "[SM"}


def test_the_tasks_load_no_framework():
    code = "import sys, lra_tasks; sys.exit(bool({'torch', 'jax'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], cwd=EXAMPLES, check=True)


def test_text_is_the_bytes_of_each_class_folder(tasks, tmp_path):
    for name, content in {"neg/a.txt": "é", "pos/b.txt": "longer", "pos/.DS_Store": "?"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, "utf-8")
    tokens, labels = next(tasks.text(3, tmp_path).batches(20, seed=0))
    seen = {(label, *row) for label, row in zip(labels.tolist(), tokens.tolist(), strict=True)}
    assert seen == {(0, 0xC3 + 1, 0xA9 + 1, tasks.PADDING), (1, *(byte + 1 for byte in b"lon"))}


def test_images_come_from_idx_files_or_class_folders(tasks, tmp_path):
    pixels = bytes([0, 7, 200, 255])
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        picture = pytest.importorskip("PIL.Image").frombytes("L", (2, 2), pixels)
        picture.save(tmp_path / name / "picture.png")
    assert tasks.image(4, tmp_path).training.sample(0)[0] == [pixels]

    images = gzip.compress(b"\0\0\x08\x03" + np.array([1, 2, 2], ">u4").tobytes() + pixels)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x01\x05")
    tokens, labels = next(tasks.image(1024, tmp_path).batches(1, seed=0))
    assert (tokens.tolist(), labels.tolist()) == ([[1, 8, 201, 256]], [5])

    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images[:-9])
    with pytest.raises(ValueError, match="not a whole IDX file"):
        tasks.image(1024, tmp_path)


@pytest.mark.parametrize("name", ["listops", "text", "retrieval", "image", "pathfinder"])
def test_the_splits_share_no_sequence(tasks, name):
    seen = [
        {one for index in range(min(100, split.size)) for one in split.sample(index)[0]}
        for split in splits(getattr(tasks, name)(1024))
    ]
    assert all(seen) and len(set().union(*seen)) == sum(map(len, seen))


def test_an_epoch_has_each_sample_once_and_batches_can_be_skipped(tasks, tmp_path):
    for index in range(6):
        write(tmp_path / str(index) / "a.txt", b"text")
    task = tasks.text(4, tmp_path)
    batches = task.batches(4, seed=0)
    labels = [label for _ in range(3) for label in next(batches)[1].tolist()]
    assert sorted(labels[:6]) == sorted(labels[6:]) == list(range(6)) and labels[:6] != labels[6:]
    assert next(task.batches(4, seed=0, skip=2))[1].tolist() == labels[8:]


@pytest.mark.parametrize("side", [10, 32])
def test_the_marks_of_pathfinder_are_joined_as_the_label_says(tasks, monkeypatch, side):
    ndimage = pytest.importorskip("scipy.ndimage")
    monkeypatch.setattr(tasks.paths, "DASH", tasks.paths.PERIOD)  # Lines with no gaps.
    distances = [[], []]
    for seed in range(300):
        [pixels], label = tasks.paths.draw(random.Random(seed), side)
        picture = np.frombuffer(pixels, np.uint8).reshape(side, side)
        marks, count = ndimage.label(picture == 255)
        a, b = np.array(ndimage.center_of_mass(picture, marks, [1, 2]))
        pieces = ndimage.label(picture, np.ones((3, 3)))[0]
        assert count == 2 and len(set(pieces[picture == 255])) == 2 - label
        distances[label].append(np.linalg.norm(a - b))
    assert min(map(len, distances)) > 120
    assert np.mean(distances[0]) == pytest.approx(np.mean(distances[1]), abs=0.2)


def test_retrieval_pairs_documents_of_one_folder_or_of_two(tasks, tmp_path):
    for name in "abc":
        for index in range(20):
            write(tmp_path / name / f"{index}.txt", f"{name}{index}".encode())
    task = tasks.retrieval(3, tmp_path)
    tokens, labels = next(task.batches(50, seed=0))
    assert labels.tolist() == (tokens[:, 0, 0] == tokens[:, 1, 0]).tolist()
    assert 15 < labels.sum() < 35 and (tokens[:, 0] != tokens[:, 1]).any(1).all()


LISTOPS = b"Source\tTarget\r\n( ( ( [MAX 2 ) 9 ) ] )\t9\r\n( ( ( [SM 7 ) 4 ) ] )\t1\r\n"


@pytest.mark.parametrize(
    "data", [LISTOPS, codecs.BOM_UTF8 + LISTOPS.replace(b"\r", b"") + b"\n", LISTOPS[15:-2]]
)
def test_listops_reads_the_released_files(tasks, tmp_path, data):
    for name in ("train", "val", "test"):
        write(tmp_path / "lra_release" / "listops-1000" / f"basic_{name}.tsv", data)
    for split in splits(tasks.listops(2000, tmp_path)):
        found = [(" ".join(tasks.WORDS[i] for i in one), label) for [one], label in samples(split)]
        assert found == [("[MAX 2 9 ]", 9), ("[SM 7 4 ]", 1)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LISTOPS.decode().encode("utf-16"), "line 1: save the file in UTF-8"),
        (LISTOPS[:-4], "line 3: expected an expression, a tab and a digit"),
        (LISTOPS.replace(b"MAX", b"AVG"), "line 2: .*AVG' is no word"),
        (LISTOPS[:15] + b"\t9", "line 2: expected an expression"),
        (LISTOPS[:15], "no samples"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_at_once(tasks, tmp_path, data, message):
    write(tmp_path / "basic_train.tsv", data)
    with pytest.raises(ValueError, match=message):
        tasks.listops(2000, tmp_path)


def test_retrieval_reads_the_released_pairs(tasks, tmp_path):
    for name in ("train", "eval", "test"):
        line = f'1.0\tP01\tP02\t"{name}\tb\n'.encode()
        write(tmp_path / "tsv_data" / f"new_aan_pairs.{name}.tsv", line)
    task = tasks.retrieval(3, tmp_path)
    assert samples(task.validation) == [([b'"eval', b"b"], 1)]
    assert (next(task.batches(1, 0))[0] - 1).tolist() == [[list(b'"tr'), [ord("b"), -1, -1]]]
    write(tmp_path / "tsv_data" / "new_aan_pairs.test.tsv", b"1.0 P01 P02\n")
    with pytest.raises(ValueError, match="two ids and two texts"):
        tasks.retrieval(3, tmp_path)


def test_imdb_keeps_its_test_set_and_gives_a_tenth_for_validation(tasks, tmp_path):
    for part in ("train/neg", "train/pos", "train/unsup", "test/neg", "test/pos"):
        for index in range(10):
            write(tmp_path / "aclImdb" / part / f"{index}.txt", part.encode())
    write(tmp_path / "aclImdb" / "train" / "urls_pos.txt", b"no review")
    task = tasks.text(20, tmp_path)
    assert [split.size for split in splits(task)] == [18, 2, 20] and task.classes == 2
    assert samples(task.validation) == [([b"train/neg"], 0), ([b"train/pos"], 1)]
    assert {(one, label) for [one], label in samples(task.test)} == {
        (b"test/neg", 0),
        (b"test/pos", 1),
    }


@pytest.mark.parametrize("suffix", ["", ".bin"])
def test_cifar_is_read_in_grey_from_both_of_its_forms(tasks, tmp_path, suffix):
    colours = np.repeat(np.array([[100, 200, 50]] * 2, np.uint8), 1024, axis=1)
    for label, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        binary = np.insert(colours, 0, label, axis=1).tobytes()
        pickled = pickle.dumps({b"data": colours, b"labels": [label] * 2}, protocol=3)
        write(tmp_path / "cifar" / f"{name}{suffix}", binary if suffix else pickled)
    task = tasks.image(1024, tmp_path)
    assert [split.size for split in splits(task)] == [9, 1, 2]
    assert task.test.sample(0) == ([bytes([153] * 1024)], 5)


def test_a_pickle_cannot_call_what_it_likes(tasks, tmp_path):
    write(tmp_path / "data_batch_1", pickle.dumps(os.getcwd))
    with pytest.raises(ValueError, match=r"not a whole batch of CIFAR-10: it asks for .*getcwd"):
        tasks.image(1024, tmp_path)


def test_pathfinder_reads_the_released_pictures_but_an_empty_one(tasks, tmp_path):
    folder = tmp_path / "lra_release" / "pathfinder32" / "curv_contour_length_14"
    lines = [f"imgs/0 sample_{i}.png {i} {i % 2} 1.0 14 4 0.5 1 1\n" for i in range(11)]
    write(folder / "metadata" / "0.npy", "".join(lines).encode())
    write(folder / "imgs" / "0" / "sample_10.png", b"")
    for i in range(10):
        picture = pytest.importorskip("PIL.Image").new("L", (32, 32), i)
        picture.save(folder / "imgs" / "0" / f"sample_{i}.png")
    for root in (tmp_path, folder.parent, folder):
        parts = [samples(split) for split in splits(tasks.pathfinder(1024, root))]
        assert list(map(len, parts)) == [8, 1, 1]
        found = sorted((pixels[0], label) for part in parts for [pixels], label in part)
        assert found == [(i, i % 2) for i in range(10)]
