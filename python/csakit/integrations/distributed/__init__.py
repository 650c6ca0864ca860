"""Selection and attention over several devices, on `torch.distributed`. docs/distributed.md is the manual."""

from csakit.integrations.distributed.attention import sharded_attention
from csakit.integrations.distributed.selection import ShardPicks, sharded_topk
from csakit.integrations.distributed.shards import Shards
from csakit.integrations.distributed.split import SplitRows

__all__ = ["ShardPicks", "Shards", "SplitRows", "sharded_attention", "sharded_topk"]
