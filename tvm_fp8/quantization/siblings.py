"""Layers that read the same input, which servers such as vLLM fuse into one."""

_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
_FIRST = {name: group[0] for group in _GROUPS for name in group}


def group_of(name: str) -> str:
    """The name of the first layer of its group, or else its own. peft adds "base_layer" to a name."""
    parent, dot, own = name.removesuffix(".base_layer").rpartition(".")
    return f"{parent}{dot}{_FIRST[own]}" if own in _FIRST else name
