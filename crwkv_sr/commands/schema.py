"""Print the JSON Schema of option files, for an editor."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    from ..training.json_schema import json_schema

    print(json.dumps(json_schema(), separators=(",", ":")))
    return 0
