import torch


def quantize(x):
    """INT8, with one scale for each row."""
    x = x.float()
    scales = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-10) / 127
    codes = (x / scales).clamp(-128, 127).to(torch.int8)
    return codes, scales
