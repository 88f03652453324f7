"""Keeps a job from resuming wrongly because its loop did work that a save does not hold.

A marked loop says where its steps end, by `stream.steps` or `stream.end_step`. An unmarked loop
does not. Its step ends somewhere in the gap between its last optimizer and its next forward pass.

- `unmarked_loop` has two parts. `gap_snapshots` takes the scheduled snapshots, and `save_check`
  judges the flushes, snapshots and closes that the loop calls itself.
- `between_loops` watches what a job does between two marked loops.
"""
