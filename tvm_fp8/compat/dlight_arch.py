"""dlight cannot read the suffix of "sm_90a", and so takes such a card for one with no tensor cores."""

from tvm.target import Target


def for_dlight(target: Target) -> Target:
    """The target to give dlight's rules. The kernel is still compiled for the original."""
    if target.kind.name != "cuda":
        return target
    return Target({**target.export(), "arch": target.attrs["arch"].rstrip("af")})
