"""Splits a clip table into a labelled quarter and an unlabelled remainder, as in DCASE 2024.

    python -m benchmarks.few_labels TABLE OUTPUT_DIRECTORY

TABLE has the columns filename, label, group and fold. `labelled.csv` is for `data.train_list`, and
`unlabelled.csv` for `distil.unlabelled`. A group is never split between them.
"""

import csv
import random
import sys
from collections import defaultdict
from pathlib import Path

LABELLED_FRACTION = 0.25


def split_table(table_path: Path, output_directory: Path) -> None:
    """Labels a random quarter of the groups of each class and fold, and at least one."""
    with table_path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    groups_by_stratum = defaultdict(set)
    for row in rows:
        groups_by_stratum[row["label"], row["fold"]].add(row["group"])
    rng, labelled_groups = random.Random(0), set()
    for _, groups in sorted(groups_by_stratum.items()):
        group_count = max(1, round(LABELLED_FRACTION * len(groups)))
        labelled_groups.update(rng.sample(sorted(groups), group_count))

    output_directory.mkdir(parents=True, exist_ok=True)
    for name, is_labelled in {"labelled.csv": True, "unlabelled.csv": False}.items():
        subset = [row for row in rows if (row["group"] in labelled_groups) == is_labelled]
        # `data.train_list` matches the table's file names, while `distil.unlabelled` opens paths.
        root = Path() if is_labelled else table_path.absolute().parent
        with (output_directory / name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["filename", "group"])
            writer.writerows([root / row["filename"], row["group"]] for row in subset)
        print(f"{name}: {len(subset)} clips in {len({row['group'] for row in subset})} groups")


if __name__ == "__main__":
    split_table(*map(Path, sys.argv[1:]))
