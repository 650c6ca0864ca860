"""SGLang's names for the layouts of an attention cache."""


def check_layout(layout: str) -> None:
    """`layout` is a member of SGLang's `KVLayout`, or its name in any case."""
    if layout not in ("v4", "V4"):
        raise ValueError(f"layout must be V4, the only one that csakit serves, but is {layout!r}")
