"""Tables that can be pasted into the docs."""


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(title, "", *(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n", flush=True)
