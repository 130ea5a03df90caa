"""Under torchrun: quantize each of the jobs in a JSON list. A job may kill the last process."""

import json
import os
import signal
import sys

import torch.distributed as dist

import bitlathe
from bitlathe._engine.block import LoadedBlock


def dying_in(block_name):
    stages = LoadedBlock.stages

    def fatal(self):
        if self.name == block_name and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return stages(self)

    return fatal


for job in json.loads(sys.argv[1]):
    if block_name := job.pop("die_in", None):
        LoadedBlock.stages = dying_in(block_name)
    bitlathe.quantize(**job)
