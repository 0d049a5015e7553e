"""A plain test that starts one of accelerate's test scripts, as accelerate's own suite does."""

import os
import runpy
import sys

import torch
from accelerate import PartialState
from accelerate.test_utils import execute_subprocess_async, get_launch_command, require_multi_device


@require_multi_device
def test_script():
    command = get_launch_command(num_processes=2, main_process_port=os.environ["PORT"])
    execute_subprocess_async([*command, __file__, os.environ["SCRIPT"]], timeout=900)


if __name__ == "__main__":
    state = PartialState()
    rank, size = state.process_index, state.num_processes
    runpy.run_module(f"accelerate.test_utils.scripts.{sys.argv.pop()}", run_name="__main__")
    used = [index for index in range(2) if torch.cuda.max_memory_allocated(index)]
    print(f"rank {rank} of {size} ran on cuda:{max(used)}")
