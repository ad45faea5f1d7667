"""`crwkv-sr bench`: speed and memory beside the peers, and the check of every backend against float64.

`plan` lists the rows for the `tasks`. `worker` takes each in a child process, with `operators`, `networks`, `steps` or
`commands`. `ratios`, `report` and `plot` present them.
"""

# By default; the others take minutes.
CPU_GROUPS = ("bi_wkv", "wkv6", "inference", "bundled", "restore", "recipes", "start")
GPU_GROUPS = (*CPU_GROUPS, "training", "scaling", "large")
GROUPS = (*GPU_GROUPS, "onnx", "paper")  # which need an extra, and a paper's data sets
PEER_SLOTS = ("bi_wkv", "wkv6", "denoise", "sr")
