"""Where csakit has been measured to be faster than the stock code. docs/sglang.md repeats the table."""

from csakit.integrations.sglang.calls import Calls

# From `csakit bench` on an H100. A hook without a line is off unless it is forced on.
FASTER: dict[str, list[Calls]] = {
    # compress/apart/* and compress/r128/*/decode*
    "forward_core_compressor": [Calls("decode", most_rows=16, ratio=4), Calls("decode", most_rows=256, ratio=128)],
    "forward_indexer_compressor": [Calls("decode", most_rows=16)],
    # select/decode/*
    "forward_c4_indexer": [Calls("decode", most_rows=64, least_keys=2048)],
    # dropin/kpool/*, rope/*, hash_topk/* and mask_topk/*
    "fast_kpool_topk_transform_fused": [Calls(most_rows=64)],
    "fused_rope_inplace": [Calls()],
    "hash_topk": [Calls()],
    "mask_topk_ids": [Calls()],
}
MEASURED_ON, MEASURED_PATH = "Hopper", "sm90"
