"""Results as Markdown tables."""

from fastopt._runtime.timing import format_duration

LAST_COLUMNS = ["GB/s", "Of limit", "Of peak", "Of bandwidth", "Added a batch", "Peak MB", "Ratio", "Target"]


def format_time_cell(seconds):
    return (
        "missing" if seconds is None else format_duration(seconds).replace(" us", " µs").replace(" ", "\xa0")
    )


def format_verdict(result):
    details, goals = result.details, []
    if details.get("budget"):
        goals.append((format_time_cell(details["budget"]), result.ours <= details["budget"]))
    if details.get("target"):
        goals.append((f"{details['target']:g}x", (result.ratio or 0) >= details["target"]))
    if details.get("limit_target"):
        goals.append(
            (f"{details['limit_target']:.0%}", result.limit >= details["limit_target"] * result.ours)
        )
    combine, word = (any, " or ") if details.get("either") else (all, " and ")
    text = word.join(goal for goal, _ in goals)
    return text if not goals or combine(met for _, met in goals) else f"**{text}: missed**"


def format_cells(result):
    details = result.details
    row = {"Case": result.case, "fastopt": format_time_cell(result.ours)}
    row |= {name: format_time_cell(seconds) for name, seconds in (result.own_variants | result.peers).items()}
    if details.get("moved"):
        row["GB/s"] = f"{details['moved'] / result.ours / 1e9:.0f}"
    if result.limit:
        row["Of limit"] = f"{result.limit / result.ours:.0%}"
    row |= {name: f"{share:.0%}" for name, share in details.get("shares", {}).items()}
    if "added_seconds_per_batch" in details:
        row["Added a batch"] = format_time_cell(max(details["added_seconds_per_batch"], 0))
    if (peaks := details.get("peak_bytes")) and peaks["fastopt"] is not None:
        row["Peak MB"] = " / ".join(
            f"{peaks[name] / 1e6:.1f}" for name in ("fastopt", result.fastest) if name
        )
    if result.ratio:
        row["Fastest peer"] = (
            f"{result.fastest.partition(',')[0]}, {format_time_cell(result.ratio * result.ours)}"
        )
        row["Ratio"] = f"{result.ratio:.{2 if result.ratio < 10 else 0}f}x"
    if target := format_verdict(result):
        row["Target"] = target
    return row


def format_markdown(rows, columns):
    lines = [columns, ["---"] + ["--:"] * (len(columns) - 1)]
    lines += [[row.get(name, "") for name in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_full_tables(results):
    tables = {}
    for result in results:
        tables.setdefault(result.table, []).append(format_cells(result))
    text = ""
    for title, rows in tables.items():
        present = dict.fromkeys(name for row in rows for name in row if name != "Fastest peer")
        first = [name for name in present if name not in LAST_COLUMNS]
        columns = first + [name for name in LAST_COLUMNS if name in present]
        text += f"## {title}\n\n{format_markdown(rows, columns)}\n"
    return text
