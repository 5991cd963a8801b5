"""Writes what a release promises to keep into `released/`. The tests replay the same scenarios.

    python tests/compatibility/release.py EXAMPLES_FOLDER

Run it with the released wholebatch installed, and give it that release's examples. The files that
are there now were written by version 0.1.0, commit 1e53090. Never write them again to make a test
pass.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import sys
from pathlib import Path

import torch
from torch import nn

import wholebatch as wb

RELEASED = Path(__file__).with_name("released")
SUBMODULES = ("distributed", "jax", "keras", "lightning", "meta", "nn", "optim", "transformers")
#: Python calls these itself, so their parameters' names do not matter.
PROTOCOLS = ("__enter__", "__exit__")


def parameters_of(function):
    """The signature as text, without annotations."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def interface_of(module):
    """Public names, each with its parameters, or with None if it is not a function."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = parameters_of(value) if inspect.isfunction(value) else None
        if not inspect.isclass(value):
            continue
        members = {}
        for kind in reversed(value.__mro__):
            members |= vars(kind) if kind.__module__.startswith("wholebatch") else {}
        if dataclasses.is_dataclass(value):  # Results, which users read and do not construct.
            members |= dict.fromkeys(["__init__", *(f.name for f in dataclasses.fields(value))])
        for key, member in members.items():
            if key in ("__init__", *PROTOCOLS) or not key.startswith("_"):
                is_method = inspect.isfunction(member) and key not in PROTOCOLS
                found[f"{name}.{key}"] = parameters_of(member) if is_method else None
    return found


def module_named(name):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return importlib.import_module(name)


def flags_of(main):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(["--help"])
    return sorted(set(re.findall(r"--[a-z][\w-]*", text.getvalue())))


def batch(step):
    return torch.arange(12.0, dtype=torch.float64).add(step).sin().view(4, 3)


def network():
    return nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)).double()


# A scenario returns the objects that have a state, and a function that takes a step with them.
def accumulator():
    model = network()
    optimizer = wb.optim.Accumulator(torch.optim.Adam(model.parameters(), 0.1), steps=3)

    def step(number):
        model(batch(number)).square().mean().backward()
        optimizer.step(weight=number + 1)

    return [model, optimizer], step


def ntasgd():
    model = network()
    optimizer = wb.optim.NTASGD(model.parameters(), 0.1, weight_decay=0.01, interval=2)

    def step(number):
        optimizer.zero_grad()
        model(batch(number)).square().mean().backward()
        optimizer.step()
        optimizer.observe(number)

    return [model, optimizer], step


def weight_drop():
    model = wb.nn.WeightDrop(nn.LSTM(3, 2).double(), ["weight_hh_l0"]).eval()

    def step(number):
        model(batch(number))[0].square().mean().backward()
        descend(model)

    return [model], step


def maml():
    model = network()
    model = wb.meta.MAML(model, 0.1, adapt_only=model[2].parameters(), learn_lr=True)

    def step(number):
        learner = model.clone()
        learner.adapt(learner(batch(number)).square().mean())
        learner(batch(-number)).square().mean().backward()
        descend(model)

    return [model], step


def descend(model):
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()


SCENARIOS = (accumulator, ntasgd, weight_drop, maml)
#: In the middle of a window, and after averaging has started.
STEPS_BEFORE, STEPS_AFTER = range(5), range(5, 8)


def states_of(objects):
    file = io.BytesIO()
    torch.save([each.state_dict() for each in objects], file)
    return torch.load(io.BytesIO(file.getvalue()))


def run_awd_lstm(example, folder, epochs):
    """Trains on from `folder`/awd_lstm.pt, if it exists. Returns the perplexities printed."""
    text = folder / "text.txt"
    text.write_text("\n".join(" ".join("abcde"[i * j % 5] for j in range(5)) for i in range(110)))
    sizes = {"embedding": 2, "hidden": 2, "layers": 2, "batch": 2, "bptt": 8, "epoch-steps": 2}
    options = sizes | {"lr": 1, "epochs": epochs, "checkpoint": folder / "awd_lstm.pt"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example.main([str(text), "--plain", "--device=cpu", *flags])
    text.unlink()
    return [float(x) for x in re.findall(r"(?:train|valid|test) (\d+\.\d+)", output.getvalue())]


def report():
    """That of a step with sweeps, a draw, and an operator that cannot be split."""
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout()).double()
    step = compile("model(wb.split(x)).sort(0).values[0].sum().backward()", "train.py", "exec")
    with wb.budget("1MiB", micro_batch=2) as run:
        exec(step, {"model": model, "wb": wb, "x": batch(0)})
    return run.report


def main(examples):
    def write_json(name, value):
        (RELEASED / name).write_text(json.dumps(value, indent=1) + "\n")

    sys.path.insert(0, examples)
    awd_lstm = importlib.import_module("awd_lstm")
    modules = ["wholebatch", *(f"wholebatch.{name}" for name in SUBMODULES)]
    write_json("interface.json", {name: interface_of(module_named(name)) for name in modules})
    write_json("demo_flags.json", flags_of(module_named("wholebatch.demo").main))
    (RELEASED / "report.json").write_text(report().to_json() + "\n")

    torch.manual_seed(0)
    states = {}
    for scenario in SCENARIOS:
        objects, step = scenario()
        states[scenario.__name__] = stages = []
        for steps in (STEPS_BEFORE, STEPS_AFTER):
            for number in steps:
                step(number)
            stages.append(states_of(objects))
    torch.save(states, RELEASED / "states.pt")

    checkpoint = RELEASED / "awd_lstm.pt"
    checkpoint.unlink(missing_ok=True)
    run_awd_lstm(awd_lstm, RELEASED, epochs=2)
    after_two = checkpoint.read_bytes()
    write_json("awd_lstm.json", run_awd_lstm(awd_lstm, RELEASED, epochs=3))
    checkpoint.write_bytes(after_two)


if __name__ == "__main__":
    main(*sys.argv[1:])
