"""Neither of TVM's pipelines builds a module that holds both S-TIR and TIRx functions."""

from tvm import ir, tirx


def lower_each_dialect(mod: ir.IRModule) -> ir.IRModule:
    """Runs each function through the stock passes of its own dialect."""
    lowered = ir.IRModule(attrs=mod.attrs)
    for is_s_tir, pipeline in ((True, "s_tir"), (False, "tirx")):
        part = {name: f for name, f in mod.functions_items() if bool(f.attrs.get("s_tir")) == is_s_tir}
        if part:
            passes, _, _ = tirx.get_tir_pipeline(pipeline)
            lowered.update(passes(ir.IRModule(part, attrs=mod.attrs)))
    return lowered
