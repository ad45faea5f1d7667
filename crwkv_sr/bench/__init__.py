"""`crwkv-sr bench`: speed and memory beside the peers, and the check of every backend against float64.

`plan` lists the rows, `worker` takes each in a child process with `operators` or `networks`, and `targets`, `report`
and `plot` present them.
"""

GROUPS = ("bi_wkv", "wkv6", "inference", "training", "recipes", "scaling", "start", "large")
CPU_GROUPS = GROUPS[:-1]  # `large` takes minutes on a CPU
PEER_SLOTS = ("bi_wkv", "wkv6", "denoise", "sr")
