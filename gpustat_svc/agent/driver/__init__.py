"""The way from NVML to a reading.

The worker process only runs jobs, each of which is one sampler on one GPU, and returns plain values
with their times. The server keeps those samples, and makes every decision.

`table` says which fields each sampler fills and how often, and `worker/samplers` makes its NVML
calls. `schedule` chooses the samplers of the next poll, and `poller` runs the polls and the
readings that callers ask for. `supervisor` decides which worker is read, and when it is replaced.
`reader` gives that worker the jobs of a reading, `stalls` tells a hung GPU from a slow driver, and
`left_out` knows the samplers that are disabled or crash. `gpu_samples` makes the `Gpu` messages.
`worker_process` and `wire` carry the messages between the server and the worker.
"""
