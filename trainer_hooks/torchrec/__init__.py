"""Everything that knows TorchRec from the inside. Importing any module here imports TorchRec."""
