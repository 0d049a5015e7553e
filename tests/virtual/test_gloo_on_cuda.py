"""gloo serves CUDA tensors only with real CUDA."""

from tests.support import run_script


def test_its_reductions_are_refused_by_name_and_nccls_still_work():
    source = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        gloo = dist.new_group(backend="gloo")
        on_device, on_host = torch.ones(2, device="cuda"), torch.ones(2)
        dist.all_reduce(on_device)
        dist.all_reduce(on_host, group=gloo)
        assert on_device.tolist() == on_host.tolist() == [2, 2]
        dist.all_reduce(on_device, group=gloo)
    """
    (finding,) = run_script(source, device="virtual-cuda").findings
    assert "gloo's all_reduce of a CUDA tensor is not supported" in finding.message
