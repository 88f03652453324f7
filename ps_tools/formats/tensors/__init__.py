"""Files of named tensors: safetensors, `torch.save`, `torch.distributed.checkpoint` and `.npz`.

Each format only says where the bytes of its tensors lie, as a `Checkpoint`. One reader then makes
tables of any checkpoint, a batch at a time. The libraries of these formats check the headers, but
would hold a whole tensor in memory.
"""
