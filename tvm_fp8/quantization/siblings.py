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
    """A name for its group, which is its own if it has none. peft adds "base_layer" to a name."""
    parent, dot, own = name.removesuffix(".base_layer").rpartition(".")
    if parent.endswith("experts"):  # a server runs all of a layer's experts as one
        return parent
    return f"{parent}{dot}{_FIRST[own]}" if own in _FIRST else name
