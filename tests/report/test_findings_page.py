import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_finding_code_is_documented():
    sources = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    codes = set(re.findall(r'\b(?:Finding|Cause)\(\s*"([a-z-]+)"', sources))
    page = (ROOT / "docs/findings.md").read_text()
    assert len(codes) > 20
    assert [code for code in sorted(codes) if f"`{code}`" not in page] == []
