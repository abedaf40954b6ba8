"""Serve requests through one hybrid layer with all five packages, and check it against a dense computation."""

import argparse
import os
import sys
from dataclasses import fields, replace
from importlib.util import find_spec
from typing import Literal

import torch

from .model import CPU_SIZES, GPU_SIZES, Sizes
from .serve import serve


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pipeline", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda if there is a GPU")
    parser.add_argument(
        "--backend",
        choices=["triton", "torch"],
        help="default: triton if it is installed. On a CPU its kernels run in Triton's slow interpreter",
    )
    parser.add_argument(
        "--path",
        choices=["fused", "staged", "both"],
        default="fused",
        help="attend straight from the pages (the default), stage by stage through copies, or both ways and compare",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the inputs and the page order (default: 0)")
    for size in fields(Sizes):
        defaults = f"default: {getattr(GPU_SIZES, size.name)} on a GPU, {getattr(CPU_SIZES, size.name)} on a CPU"
        flag = "--" + size.name.replace("_", "-")
        parser.add_argument(flag, type=positive, metavar="N", help=f"{size.metadata['help']} ({defaults})")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    backend: Literal["triton", "torch"] = options.backend or ("triton" if find_spec("triton") else "torch")
    given = {size.name: value for size in fields(Sizes) if (value := getattr(options, size.name))}
    sizes = replace(GPU_SIZES if device.type == "cuda" else CPU_SIZES, **given)
    if sizes.context <= sizes.steps:
        parser.error(f"--context must be more than the {sizes.steps} decode steps, got {sizes.context}")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if backend == "triton" and not find_spec("triton"):
        parser.error("--backend triton needs Triton, which is not installed")

    place = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    if device.type == "cpu" and backend == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
        place += ", in Triton's interpreter"
    print(f"Running on {place}: " + ", ".join(f"{name} {value}" for name, value in vars(sizes).items()), flush=True)
    torch.manual_seed(options.seed % 2**64)
    try:
        record = serve(sizes, device, backend, options.path)
    except ValueError as error:  # a size past a package's limit
        parser.error(str(error))
    print(f"\n{record.table(backend)}")
    if mismatches := record.mismatches():
        print(f"MISMATCH with the dense computation in: {'; '.join(mismatches)}", file=sys.stderr)
        return 1
    print("Every stage matches the dense computation.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
