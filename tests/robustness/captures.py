"""Copies of the samples to tamper with, and what the commands make of them."""

import shutil

from tests.paths import SAMPLES


def copied(sample, directory):
    """The sample's first two requests, which are quicker to judge than all three."""
    shutil.copytree(SAMPLES / sample, directory, ignore=shutil.ignore_patterns("0_3.*"))
    return directory


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def judgement(result):
    """What a comparison concludes."""
    tensors = [(row["request"], row["name"], row["verdict"]) for row in result.json["tensors"]]
    return result.exit_code, result.json["verdict"], result.json["findings"], result.json["layers"], tensors
