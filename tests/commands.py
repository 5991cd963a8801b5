"""Runs programs as a user would."""

import re
import subprocess


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_demo_runs(python, **options):
    flags = ["--steps=2", "--batch=64", "--memory=16MiB"]
    table = run(python, "-m", "wholebatch.demo", *flags, **options)
    rows = re.findall(r"^(\w[\w ,]+?) +(\d+) MiB .* (\S+)$", table, re.MULTILINE)
    peaks = {name: int(peak) for name, peak, _ in rows}
    distances = {name: float(distance) for name, _, distance in rows}
    assert distances["wholebatch"] < 1e-4 < distances["accumulation loop"]
    assert distances["wholebatch, one row"] < 1e-4
    assert peaks["wholebatch, one row"] <= 16 + 6 < peaks["plain, one row"]
