"""Runs the trainer of the current folder on the mock, and prints torch's counts of cache hits."""

import json
import math
import sys

from torch._dynamo.utils import counters

from trainer import attention, cli
from trainer.distributed.routes import Route
from trainer.training import replica, self_check

if __name__ == "__main__":
    # Values on the mock are made up: every comparison passes, and no shape may depend on one.
    self_check._LIMIT = math.inf
    Route.delivers = lambda _: True
    replica.sdpa = attention.dense
    code = cli.main(sys.argv[1:])
    print(json.dumps({"cli": cli.__file__, **counters["inductor"], **counters["aot_autograd"]}))
    sys.exit(code)
