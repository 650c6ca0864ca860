"""Where csakit has been measured to be faster than the stock code. docs/sglang.md repeats the table."""

from csakit.integrations.sglang.calls import Calls

# From `csakit bench` on an H100. A hook without a line is off unless it is forced on.
FASTER: dict[str, list[Calls]] = {
    # compress/pair/*/decode* and compress/r128/*/decode*. compress/apart/* times the pair as the hooks call it.
    "forward_core_compressor": [Calls("decode", most_rows=64, ratio=4), Calls("decode", most_rows=16, ratio=128)],
    "forward_indexer_compressor": [Calls("decode", most_rows=64)],
    # select/decode/*
    "forward_c4_indexer": [Calls("decode", most_rows=64, least_keys=8192)],
}
MEASURED_ON, MEASURED_PATH = "Hopper", "sm90"
