"""The schedule of DeepGEMM's scorer and the plan of SGLang's top-k, as lists of pairs."""

_MOST_ROWS_ABOVE = {393216: 128, 262144: 112, 196608: 80, 131072: 60, 98304: 45, 65536: 30}


def schedule(lengths, parts, remainder_last):
    units = [(row, unit) for row, length in enumerate(lengths) for unit in range(-(-length // 256))]
    each, spare = divmod(len(units), parts)
    sizes = sorted([each] * (parts - spare) + [each + 1] * spare, reverse=not remainder_last)
    units.append((len(lengths), 0))
    return [list(units[sum(sizes[:part])]) for part in range(parts + 1)]


def topk_plan(lengths, threshold=-1):
    if threshold < 0:
        threshold = max(_MOST_ROWS_ABOVE)
        for lower, most in _MOST_ROWS_ABOVE.items():
            if sum(length > lower for length in lengths) > most:
                break
            threshold = lower
    threshold = max(threshold, 32768)
    longer = [[row, length] for row, length in enumerate(lengths) if length > threshold]
    return [[threshold, len(longer)], *longer] + [[0, 0]] * (len(lengths) - len(longer))
