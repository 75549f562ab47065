"""A comparison laid out as the paper's Table I, in text or Markdown."""

from collections.abc import Sequence

from raincap.evaluation.comparison import Comparison, Row
from raincap.evaluation.statistics import Estimate

Table = list[list[str]]  # The first row is the header.

PAPER_NAMES = {"plain": "NIC_T", "source": "NIC_S", "derained": "NIC_T(D)", "matched": "Proposed"}
# The paper prints these times 100, and CIDEr as it is.
_PERCENT = {"Bleu_1": "BLEU-1", "Bleu_2": "BLEU-2", "Bleu_3": "BLEU-3", "Bleu_4": "BLEU-4"}
_PERCENT |= {"METEOR": "METEOR", "ROUGE_L": "ROUGE-L"}

# Table I of Son and Ye (2021): 5,000 MSCOCO photos, ResNet-101, NLTK's METEOR.
PAPER_TABLE: Table = [
    ["Method", "Photos", "BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR (nltk)", "ROUGE-L", "CIDEr"],
    ["NIC_T", "clear", "73.25", "56.64", "43.68", "33.28", "49.94", "54.50", "1.0418"],
    ["NIC_T", "rain", "52.84", "32.40", "19.97", "12.87", "29.39", "37.81", "0.2715"],
    ["NIC_S", "rain", "54.99", "36.10", "24.34", "16.67", "32.24", "43.65", "0.5407"],
    ["NIC_T(D)", "rain", "61.63", "43.22", "30.81", "21.98", "38.59", "45.93", "0.6049"],
    ["Proposed", "rain", "68.31", "50.87", "37.98", "28.13", "44.72", "50.47", "0.8425"],
]


def score_table(comparison: Comparison) -> Table:
    keys = [key for key in _PERCENT if comparison.rows[0].scores.get(key) is not None]
    names = [_PERCENT[key] + (f" ({comparison.variants[key]})" if key in comparison.variants else "") for key in keys]
    table = [["Method", "Photos", *names, "CIDEr"]]
    for row in comparison.rows:
        cider = row.scores["CIDEr"]
        cells = [f"{100 * (row.scores[key] or 0):.1f}" for key in keys]
        cells.append("n/a" if cider is None else _with_interval(Estimate(cider, *row.intervals["CIDEr"]), ".3f"))
        table.append([*labels(row, comparison), *cells])
    return table


def gain_table(comparison: Comparison) -> Table:
    table = [["Method", "Photos", "Won back", "CIDEr / plain's", "Feature distance", "p (CIDEr)", "p (distance)"]]
    for row in comparison.rows[1:]:
        p_values = [row.p_against_matched.get(key) for key in ("CIDEr", "feature_distance")]
        table.append(
            [
                *labels(row, comparison),
                _with_interval(None if row.method == "plain" else row.won_back, ".0%"),
                _with_interval(row.share_of_plain, ".1%"),
                _with_interval(row.feature_distance, "#.3g"),
                *("" if p is None else f"{p:.4f}" for p in p_values),
            ]
        )
    used = [column for column in zip(*table, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*used, strict=True)]


def footnotes(comparison: Comparison) -> list[str]:
    settings = ", ".join(f"{key} {value}" for key, value in comparison.settings.items())
    return [
        f"{len(comparison.photos):,} photos; {settings}.",
        "Brackets are 95% bootstrap intervals. p is from a paired test against `matched`.",
        *comparison.notes,
        comparison.signature,
    ]


def as_text(comparison: Comparison) -> str:
    tables = [_aligned(table, "  ") for table in (score_table(comparison), gain_table(comparison)) if table]
    return "\n\n".join("\n".join(lines) for lines in (*tables, footnotes(comparison))) + "\n"


def as_markdown(comparison: Comparison) -> str:
    tables = [markdown_table(table) for table in (score_table(comparison), gain_table(comparison)) if table]
    *sentences, signature = footnotes(comparison)
    return "\n\n".join([*tables, " ".join(sentences).replace("<", "&lt;"), f"`{signature}`"]) + "\n"


def markdown_table(table: Table) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (table[0], ["---"] * len(table[0]), *table[1:]))


def _aligned(table: Sequence[Sequence[str]], gap: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in table]


def labels(row: Row, comparison: Comparison) -> list[str]:
    name = f"{row.method} ({PAPER_NAMES[row.method]})" if row.method in PAPER_NAMES else row.method
    rain_added = any(each.rain for each in comparison.rows)
    return [name, "rain" if row.rain else "clear" if rain_added else "as given"]


def _with_interval(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    return f"{estimate.value:{style}} [{estimate.low:{style}}, {estimate.high:{style}}]"
