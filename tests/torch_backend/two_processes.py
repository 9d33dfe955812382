"""Run by each process of `torchrun`. An assertion fails unless the two agree with one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zellige


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x))).tanh()


def data_parallel_step(model, x):
    alone = copy.deepcopy(model)
    shared = torch.compile(nn.parallel.DistributedDataParallel(model), backend="zellige")
    with zellige.torch_backend.report() as report:
        for runnable, batch in ((alone, x), (shared, x.chunk(2)[dist.get_rank()])):
            runnable(batch).square().mean().backward()
            torch.optim.SGD(runnable.parameters(), 0.5).step()
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))
    assert report.zellige_share == 1, str(report)


def fully_sharded_step(model, x):
    alone, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    model.compile(backend="zellige")
    fully_shard(model, mesh=mesh)
    with zellige.torch_backend.report() as report:
        for runnable, batch in ((alone, x), (model, x.chunk(2)[dist.get_rank()])):
            runnable(batch).square().mean().backward()
            torch.optim.SGD(runnable.parameters(), 0.5).step()
    torch.testing.assert_close([p.full_tensor() for p in model.parameters()], list(alone.parameters()))
    assert len(report.graphs) == 2 and report.zellige_share == 1, str(report)


@torch.no_grad()
def tensor_parallel_mlp(model, x):
    expected = model(x)
    parallelize_module(
        model, init_device_mesh("cpu", (2,)), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    with zellige.torch_backend.report() as report:
        torch.testing.assert_close(torch.compile(model, backend="zellige")(x), expected)
    kept = {each.operator for each in report.fallbacks}
    assert report.graphs and "_c10d_functional::all_reduce" in kept, str(report)
    assert all("c10d" in name for name in kept), str(report)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for check in (data_parallel_step, fully_sharded_step, tensor_parallel_mlp):
        check(Mlp(), torch.randn(12, 16))
    dist.barrier()  # Neither may close its connections, or exit, while gloo is still at work.
    dist.destroy_process_group()
