"""Makes the site from pages that are written for a git host.

The Markdown files at the repository's root become pages too. A list item that is only a link from a public name to its
source becomes that name's reference. The site has no other files of the repository, so a link to one is checked, and
then shown as text.
"""

import logging
import posixpath
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
REFERENCE = re.compile(r"^- \[`(tilegym\.[\w.]+)`\]\([./]*tilegym/.*\.py\)$", re.MULTILINE)
CODE_OR_LINK = re.compile(
    r"```.*?```|`[^`]*`|\[(?P<text>[^\[\]]*)\]\((?P<path>[^):#]+)(?P<anchor>#[^)]*)?\)", re.DOTALL
)

# From the repository's path to the site's.
ROOT_PAGES = {path.name: path.name for path in ROOT.glob("*.md")} | {"README.md": "index.md"}

log = logging.getLogger("mkdocs.hooks")


class Examples(griffe.Extension):
    """griffe reads a section as doctests only if its title is in the plural."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_files(files: Files, config: Any) -> Files:
    for source, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source), inclusion=InclusionLevel.INCLUDED))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    name = page.file.src_uri
    folder = "" if name in ROOT_PAGES.values() else posixpath.dirname(f"docs/{name}")

    def relink(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        path = posixpath.normpath(posixpath.join(folder, match["path"]))
        if path in ROOT_PAGES or path.startswith("docs/"):
            target = ROOT_PAGES.get(path, path.removeprefix("docs/"))
            return (
                f"[{match['text']}]({posixpath.relpath(target, posixpath.dirname(name) or '.')}{match['anchor'] or ''})"
            )
        if not (ROOT / path).exists():
            log.warning("%s links to %s, which does not exist", name, path)
        return f"`{path}`" if path.endswith(match["text"].strip("`")) else f"{match['text']} (`{path}`)"

    return CODE_OR_LINK.sub(relink, REFERENCE.sub(r"::: \1\n", markdown))
