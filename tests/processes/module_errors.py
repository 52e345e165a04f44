"""Makes the verbs and the CUDA module throw, and prints what Python catches."""

import numpy as np

import paceline
from paceline._plans import Plan

try:
    paceline.Worker(transport="rdma")
except Exception as error:
    print(f"verbs: {type(error).__name__}: {error}")

with paceline.Worker(transport="tcp") as worker:
    tensors = [("tensor", (3,), np.zeros(3, np.float32), 0, False, paceline._core.Halves.NONE, False)]
    try:
        # The public call takes its GPU from a tensor, and none can be made on a GPU that is not there.
        worker._worker.dense("table", tensors, Plan(paceline.Add()), (999, 0))
    except Exception as error:
        print(f"cuda: {type(error).__name__}: {error}")
