"""Check gradients in bf16, and measure a GRPO run, the Engine and the head on one GPU."""

import os
import sys

import torch

from benchmarks.gpu_check.runner import PARTS, run_in_process, run_parts, write_rows
from benchmarks.results import new_parser


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", help="run the one part in this process, and append its rows to this file")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a GPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.rows:
        write_rows(options.only[0], options.rows)
    elif not run_parts(options.only, options.out, run_in_process):
        sys.exit(1)


if __name__ == "__main__":
    main()
