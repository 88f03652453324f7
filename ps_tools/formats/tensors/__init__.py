"""A model as one safetensors file: its `state_dict`, and further tensors where that is not enough.

The library can only write tensors that are whole in memory, and reads by mapping the file. So it
checks the header, and the bytes are moved here, a batch at a time.
"""
