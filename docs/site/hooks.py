"""Adds to the site the pages that lie outside docs/, and turns the repository's links into the site's.

A notebook is shown as `make notebooks` left it in build/, or without outputs if it is not there.
"""

import html
import json
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))
# From the path in the repository to that on the site.
OUTSIDE = {
    "README.md": "index.md",
    **{name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "notebooks/README.md")},
    **{f"notebooks/{name}.ipynb": f"notebooks/{name}.md" for name in NOTEBOOKS},
}
SOURCES = {page: source for source, page in OUTSIDE.items()}

CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?P<path>[^)#:\s]+)(?=[#)])", re.MULTILINE | re.DOTALL)
COLOURS = re.compile(r"\x1b\[[\d;]*m")
OUTPUT_STYLE = """<style>
pre { margin: 0 1em; font-size: 13px; white-space: pre-wrap }
img { max-width: 100% }
.dataframe { border: 0; border-collapse: collapse; font-size: 13px; white-space: nowrap }
.dataframe td, .dataframe th { border: 0; border-bottom: 1px solid #ddd; padding: 0.3em 0.7em }
</style>"""

outputs = []  # Markdown would change their HTML, so a page holds only their numbers until it is rendered.


def output_html(output):
    data = {kind: "".join(value) for kind, value in output.get("data", {}).items()}
    if "text/html" in data:
        return data["text/html"]
    if "image/svg+xml" in data:
        return data["image/svg+xml"]
    if "image/png" in data:
        return f'<img alt="The picture that the cell drew" src="data:image/png;base64,{data["image/png"]}">'
    if "application/vnd.jupyter.widget-view+json" in data:  # a progress bar
        return ""
    text = data.get("text/plain") or "".join(output.get("text", ""))
    return f"<pre>{html.escape(COLOURS.sub('', text))}</pre>" if text.strip() else ""


def notebook_markdown(source):
    executed = ROOT / "build" / source.name
    parts = []
    for cell in json.loads((executed if executed.exists() else source).read_text(encoding="utf-8"))["cells"]:
        text = "".join(cell["source"])
        parts.append(f"```python\n{text}\n```" if cell["cell_type"] == "code" else text)
        for shown in filter(None, map(output_html, cell.get("outputs", ()))):
            parts.append(f"<!-- output {len(outputs)} -->")
            outputs.append(shown)
    if not executed.exists():
        parts.insert(1, f"*This page has no outputs. `make notebook-{source.stem} docs` adds them.*")
    return "\n\n".join(parts)


def on_files(files, config):
    outputs.clear()
    for name, page in OUTSIDE.items():
        source = ROOT / name
        text = notebook_markdown(source) if source.suffix == ".ipynb" else source.read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text))
    docstrings = "# Signatures and docstrings\n\n::: yax_nb\n"
    files.append(File.generated(config, "reference/docstrings.md", content=docstrings))
    return files


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    folder = posixpath.dirname(SOURCES.get(here, f"docs/{here}"))

    def for_the_site(match):
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(folder, match["path"]))
        return "](" + posixpath.relpath(OUTSIDE.get(target, target.removeprefix("docs/")), posixpath.dirname(here))

    # In a table, GitHub needs a `|` in code to be escaped, and MkDocs would show the backslash.
    markdown = re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown, flags=re.MULTILINE)
    return CODE_OR_LINK.sub(for_the_site, markdown)


def on_post_page(output, **_):
    def shown(match):
        # The shadow root keeps the theme's styles away from the output's own.
        inside = OUTPUT_STYLE + outputs[int(match[1])]
        return f'<div class="output"><template shadowrootmode="open">{inside}</template></div>'

    return re.sub(r"<!-- output (\d+) -->", shown, output)
