"""Every random draw has a seed named after its place in the run, so a resumed run draws what an unbroken one would."""

from hashlib import blake2b


def derive_seed(*place: object) -> int:
    return int.from_bytes(blake2b(repr(place).encode(), digest_size=7).digest())
