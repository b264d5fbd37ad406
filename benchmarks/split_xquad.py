"""Write XQuAD's first 24 articles to DIR/tune.json and its last 24 to DIR/report.json.

Usage: python benchmarks/split_xquad.py xquad.en.json DIR
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    articles, folder = json.loads(Path(sys.argv[1]).read_bytes())["data"], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for name, half in (("tune", articles[:24]), ("report", articles[24:])):
        (folder / f"{name}.json").write_text(json.dumps({"data": half}))
