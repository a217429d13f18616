"""The manual says what the code does, and its links lead somewhere."""

import re

import pytest

import halfstep
from halfstep.ops.operators import OPS
from tests.release.surface import ROOT, commands, finding_codes, json_records, python_names

PAGES = sorted(
    page for pattern in ("*.md", "benchmarks/*.md", "docs/*.md", "examples/*/*.md") for page in ROOT.glob(pattern)
)
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(name):
    return (ROOT / "docs" / name).read_text()


def section(name, heading):
    """From that second-level heading to the next."""
    return read(name).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def rows(text):
    """The cells of each table row that starts with code."""
    return [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if re.match(r"\| \[?`", line)]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_by_command():
    return {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"}
        for name, command in commands().items()
    }


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


@EVERY_PAGE
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@EVERY_PAGE
def test_named_source_files_exist(page):
    files = [path.as_posix() for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = [word for word in quoted(prose(page)) if re.fullmatch(r"\w+/[\w/]+\.py", word)]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@EVERY_PAGE
def test_examples_use_flags_that_exist(page):
    flags, text = flags_by_command(), page.read_text().replace("\\\n", "")
    examples = re.findall(r"(?:^|`|\$ |RUN )halfstep ([a-z]+)([^`#&\n]*)", text, re.MULTILINE)
    unknown = [(name, flags_in(rest) - flags[name]) for name, rest in examples if name != "trtexec"]
    assert [each for each in unknown if each[1]] == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_flag_is_documented():
    documented = flags_in(" ".join(quoted(section("reference.md", "Commands")))) - {"--help"}
    assert documented ^ set().union(*flags_by_command().values()) == set()


def test_shared_options_name_the_commands_that_take_them():
    flags = flags_by_command()
    del flags["halfstep"], flags["trtexec"]
    table = read("reference.md").partition("### Shared options")[2].partition("\n#")[0]
    assert rows(table)
    for options, takers, *_ in rows(table):
        named = set(flags) - set(quoted(takers)) if takers.strip().startswith("All") else set(quoted(takers))
        for flag in flags_in(options):
            assert {name for name in flags if flag in flags[name]} == named, flag


def test_every_name_and_every_argument_without_a_flag_is_documented():
    words = set(re.findall(r"\w+", section("reference.md", "Python API")))
    flags = set().union(*flags_by_command().values())
    names = {re.search(r"[A-Za-z_]\w*", word)[0] for each in python_names().values() for word in each}
    assert {*halfstep.__all__} <= names
    assert {name for name in names - words if f"--{name.replace('_', '-')}" not in flags} == {"Exception"}


def test_the_reference_has_exactly_the_json_keys():
    table = rows(section("reference.md", "JSON"))
    documented = {path: set(quoted(keys)) for paths, keys in table for path in quoted(paths)}
    written = {
        path: set(keys) - {"schema_version", "findings"}
        for path, keys in json_records().items()
        if not path.startswith("build") and not path.endswith("findings[]")
    }
    assert [path for path in documented | written if documented.get(path) != written.get(path)] == []


def test_the_reference_has_exactly_the_finding_codes():
    table = rows(section("reference.md", "Findings"))
    assert sorted(code for row in table for code in quoted(row[0])) == finding_codes()


def test_the_limits_page_has_exactly_the_native_operators():
    native = section("limits.md", "Operators")
    assert {name for row in rows(native) for name in quoted(row[0])} == {
        name for name, op in OPS.items() if (op.translate or op.bounded) and not name.startswith("halfstep::")
    }
