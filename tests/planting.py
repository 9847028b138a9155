"""Changes to a module's tensors. Each takes all the tensors, and the start of that module's names."""

import torch


def change(role, how):
    """`how` takes and gives a tensor. One of bytes comes as uint8."""

    def plant(tensors, prefix):
        old = tensors[prefix + role]
        tensors[prefix + role] = how(old) if old.itemsize > 1 else how(old.view(torch.uint8)).view(old.dtype)

    return plant


def put(role, value, where=-1):
    def fill(tensor):
        tensor.view(-1)[where] = value
        return tensor

    return change(role, fill)


def drop(*roles):
    def plant(tensors, prefix):
        for name in [name for name in tensors if name.startswith(tuple(prefix + role for role in roles))]:
            del tensors[name]

    return plant


def unquantized(tensors, prefix):
    drop("")(tensors, prefix)
    tensors[prefix + "weight"] = torch.ones(256, 384, dtype=torch.bfloat16)


def swapped_nibbles(codes):
    data = codes.view(torch.uint8)
    return ((data >> 4) | (data << 4)).view(codes.dtype)


def reordered(order):
    """Each word gets its nibbles in this order."""

    def reorder(words):
        nibbles = [(words.view(torch.int32) >> 4 * old & 15) << 4 * new for new, old in enumerate(order)]
        return sum(nibbles).view(words.dtype)

    return reorder


def random_bytes(codes):
    shape = codes.view(torch.uint8).shape
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).view(codes.dtype)


def zeroed(start, stop):
    """These of a tensor's bytes."""

    def zero(tensor):
        tensor.view(-1).view(torch.uint8)[start:stop] = 0
        return tensor

    return zero
