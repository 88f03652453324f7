"""The gRPC service: who may call, how much may be in flight, and what each call does."""
