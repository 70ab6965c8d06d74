"""Build the three texts of docs/benchmarks.md, as JSONL with a `text` column.

    python -m scripts.benchmarks.texts OUT [--wikitext wiki.valid.tokens wiki.test.tokens]

validation.jsonl and test.jsonl hold the articles of WikiText-2, one a row. other.jsonl holds topics
of Python's reference manual, whose wording depends on the Python version that runs this.
"""

import argparse
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

SPLITS = ("validation", "test")
MIN_CHARACTERS = 3000  # shorter articles and topics are left out
MANUAL_TOPICS = 12
# A section has `= =`. A formula's line can look like a title, but has no blank lines around it.
_BEFORE_TITLE = re.compile(r"\n ?\n(?= = [^=\n].* = ?\n ?\n)")


def articles(raw: str) -> list[str]:
    """Split WikiText at its ` = Title = ` lines."""
    stripped = (article.strip() for article in _BEFORE_TITLE.split(raw))
    return [article for article in stripped if len(article) >= MIN_CHARACTERS]


def manual_topics() -> list[str]:
    long_enough = [text for _, text in sorted(topics.items()) if len(text) >= MIN_CHARACTERS]
    return long_enough[:MANUAL_TOPICS]


def download(split: str) -> str:
    """A split as the text of its raw file. The Hub has a row per line, empty for a blank one."""
    from datasets import load_dataset

    lines = load_dataset("Salesforce/wikitext", "wikitext-2-v1", split=split)["text"]
    return "".join(line or " \n" for line in lines)


def write_rows(path: Path, texts: list[str]) -> None:
    rows = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    path.write_text("".join(rows), encoding="utf-8")
    print(f"{path}: {len(texts)} rows")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument(
        "--wikitext",
        type=Path,
        nargs=2,
        metavar=("VALID", "TEST"),
        help="local files, in place of the Hub's dataset",
    )
    args = parser.parse_args(argv)

    args.out.mkdir(parents=True, exist_ok=True)
    for index, split in enumerate(SPLITS):
        raw = args.wikitext[index].read_text("utf-8") if args.wikitext else download(split)
        write_rows(args.out / f"{split}.jsonl", articles(raw))
    write_rows(args.out / "other.jsonl", manual_topics())


if __name__ == "__main__":
    main()
