"""Start this Python on the mock: python -m tests.mock_cuda [--card CARD] [--gpus N] ARGUMENTS..."""

import argparse
import os
import sys

from tests.mock_cuda.runner import CARDS, environment

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--card", choices=CARDS, default="h100")
parser.add_argument("--gpus", type=int, choices=range(1, 17), default=8, metavar="N")
parser.add_argument("-m", nargs=argparse.REMAINDER, help="a module and its arguments")
parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
chosen = parser.parse_args()
arguments = ["-m", *chosen.m] if chosen.m else chosen.script
os.execve(sys.executable, [sys.executable, *arguments], environment(chosen.card, chosen.gpus))
