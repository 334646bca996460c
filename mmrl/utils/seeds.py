"""Seeds that depend on their purpose, and not on batch layout or call order."""

from hashlib import blake2b

import torch


def derive_seed(*parts: int | str | bytes) -> int:
    """One 63-bit seed for each distinct list of parts."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def generator(*parts: int | str | bytes) -> torch.Generator:
    """A CPU generator seeded from the parts."""
    return torch.Generator().manual_seed(derive_seed(*parts))
