"""Prints the bytes that full-size DLRM-v2 exchanges in a step, from its plans. Nothing is run."""

import dlrm_v2
import torch

BATCH_SIZE = 2048
LINK_GBITS = 25, 100


def table() -> str:
    speeds = "".join(f" Estimate at {gbits} Gbit/s |" for gbits in LINK_GBITS)
    lines = [f"| Hosts | Type | Tables and state | Sent in a step |{speeds}"]
    lines.append("|---" * (4 + len(LINK_GBITS)) + "|")
    for hosts in 2, 8, 64:
        for name, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
            plan = dlrm_v2.plan(dlrm_v2.collection(max(dlrm_v2.ROWS), dtype), hosts, BATCH_SIZE)
            memory, sent = max(plan.memory), max(plan.sent)
            times = "".join(f" {8 * sent / gbits / 1e6:.1f} ms |" for gbits in LINK_GBITS)
            lines.append(
                f"| {hosts} | {name} | {memory / 2**30:.1f} GiB | {sent / 1e6:.1f} MB |{times}"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
