"""Pushing and pulling a tensor, beside plain pickling of it. Run it with no arguments."""

import contextlib
import pickle
import statistics
import time

import torch

import jupyter_spmd

MIB = 256
ROUNDS = 5


def main():
    tensor = torch.rand(MIB * 2**18)
    with contextlib.redirect_stdout(None), jupyter_spmd.allocate(host="local", procs=4) as ranks:
        work = {
            "pickle.dumps and loads": lambda: pickle.loads(pickle.dumps(tensor, 5)),
            "push to 1 rank": lambda: ranks.push({"tensor": tensor}, ranks=0),
            "push to 4 ranks": lambda: ranks.push({"tensor": tensor}),
            "pull from 1 rank": lambda: ranks.pull("tensor", rank=3),
        }
        seconds = {name: [] for name in work}
        for _ in range(ROUNDS):
            for name, action in work.items():
                began = time.perf_counter()
                result = action()
                seconds[name].append(time.perf_counter() - began)
            assert torch.equal(result, tensor)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    for name, median in medians.items():
        ratio = median / medians["pickle.dumps and loads"]
        print(f"{name:24} {median:5.2f} s  {MIB / median:4.0f} MiB/s  {ratio:4.1f}")


if __name__ == "__main__":
    main()
