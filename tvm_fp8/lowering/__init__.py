"""From TIR with FP8 in it to machine code: casts, passes, targets and the CUDA compiler."""
